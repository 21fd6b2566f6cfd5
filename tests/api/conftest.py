"""A second scripted server, for what the plain one lacks."""

import pytest

from tests.support.fake import serve_fake
from tests.text.templates import TEMPLATES


@pytest.fixture(scope="session")
def _thinker(tmp_path_factory, adapter_folder):
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(TEMPLATES["qwen3"], "utf-8")
    with serve_fake(
        chat_template=template,
        served_model_aliases=["claude-haiku", "gpt/mini"],
        adapters=f"pirate={adapter_folder}",
    ) as server:
        yield server


@pytest.fixture
def thinker(_thinker):
    """It has Qwen3's template, which reasons and takes tools, two aliases and an adapter."""
    yield _thinker
    _thinker.runner.reset()
