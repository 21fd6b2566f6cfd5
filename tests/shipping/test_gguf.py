"""`tokenline build` of a GGUF."""

import shutil

import httpx
import pytest

from tests.shipping.support import BENTOML, TOKENLINE, attempt, run, serving
from tests.support.gguf_files import random_model, write_model
from tokenline import LLM

pytestmark = pytest.mark.shipping


def test_the_bento_serves_once_the_files_and_the_cache_are_gone(home, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    write_model(folder / "tiny.gguf", random_model("llama"), split_max_tensors=20)
    env = home | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    refused = attempt(*TOKENLINE, "build", folder, "--backend", "vllm", env=env)
    assert refused.returncode == 1
    assert "vllm cannot serve a GGUF" in refused.stderr

    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0}
    with LLM(model=str(folder)) as llm:
        expected = llm.generate(**request).text
    tag = run(*TOKENLINE, "build", folder, env=env)
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "assets")
    with serving(*BENTOML, "serve", tag, env=env, cwd=tmp_path) as server:
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=60).json()
    assert reply["choices"][0]["message"]["content"] == expected
