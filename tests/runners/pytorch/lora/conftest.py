import pytest

from tests.support.lora import (
    BIASED,
    save_base,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), "llama", **BIASED)
