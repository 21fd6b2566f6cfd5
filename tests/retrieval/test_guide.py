"""The guide to retrieval as it is written: its server, its curl commands and its two programs."""

import json
import os
import shlex
import subprocess

import pytest

from tests.compat.venvs import python_of
from tests.shipping.support import TOKENLINE, serving
from tests.support.manual import blocks

pytestmark = pytest.mark.heavy
GUIDE = "docs/guides/retrieval.md"


@pytest.fixture(scope="module")
def served():
    _, *arguments = shlex.split(blocks(GUIDE, "sh")[0].replace("\\\n", ""))
    with serving(*TOKENLINE, *arguments) as server:
        yield server


@pytest.fixture
def run(served, tmp_path):
    for corpus in ["corpora/stopwords", "tokenizers/punkt", "tokenizers/punkt_tab"]:
        (tmp_path / corpus).mkdir(parents=True)  # else importing LlamaIndex fetches them
    environment = os.environ | {"NLTK_DATA": str(tmp_path), "LANGSMITH_TRACING": "false"}

    def run(interpreter, code):
        command = [interpreter, "-c", code.replace("http://127.0.0.1:3000", served.url)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


def test_the_curl_commands(run):
    embedded, ranked = (json.loads(run("sh", code)) for code in blocks(GUIDE, "sh")[1:])
    assert len(embedded["data"][0]["embedding"]) == 4
    assert "ferry" in ranked["results"][0]["document"]["text"]


@pytest.mark.parametrize(
    ("client", "package"), [("langchain", "langchain_core"), ("llamaindex", "llama_index")]
)
def test_a_framework_embeds_retrieves_reranks_and_answers(served, run, client, package):
    [program] = [code for code in blocks(GUIDE, "python") if package in code]
    before = served.metric("tokenline_pooled_inputs_total")
    source, answer = run(python_of(f"{client}-retrieval"), program).split("Answer:")

    assert source == "Source: The first ferry to the island leaves at 7:40.\n"
    assert "7:40" in answer
    # Four notes and the question were embedded, and three notes were scored.
    assert served.metric("tokenline_pooled_inputs_total") - before == 4 + 1 + 3
