"""What the guards add to the replies that BentoML itself sends."""

import httpx
import pytest


@pytest.mark.parametrize("path", ["/bento/generate", "/bento/generate_stream"])
def test_a_bento_method_names_the_adapters_digest(server, path):
    body = {"prompt": "a", "max_tokens": 1}
    entries = httpx.get(f"{server.url}/v1/adapters", timeout=60).json()["data"]
    (digest,) = (entry["digest"] for entry in entries if entry["name"] == "first")
    assert server.post(path, body | {"adapter": "first"}).headers["x-adapter-digest"] == digest
    assert "x-adapter-digest" not in server.post(path, body).headers
