"""The dialect on a real model, on each runner."""

import httpx
import pytest

from tests.support.responses import respond, written
from tests.support.server import joined

GREEDY = {"temperature": 0, "max_output_tokens": 6}


@pytest.mark.parametrize("adapter", [None, "first"])
def test_the_text_is_that_of_the_native_stream(server, adapter):
    question = {"role": "user", "content": "東北季風如何影響台灣氣候？"}
    native = server.stream(messages=[question], adapter=adapter, temperature=0, max_tokens=6)
    response = respond(server, stream=True, model=adapter, input=[question], **GREEDY)

    assert written(response) == [("message", joined(native))]
    assert response["model"] == (adapter or native[0]["model"])
    stored = httpx.get(f"{server.url}/v1/responses/{response['id']}")
    assert stored.headers.get("X-Adapter-Digest") == native[0].get("adapter_digest")


def test_a_second_turn_finds_the_first_in_the_cache(server):
    first = respond(server, input="Tell me about the sea. " * 41, **GREEDY)
    second = respond(server, input="Go on.", previous_response_id=first["id"], **GREEDY)
    cached = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert cached >= 0.9 * first["usage"]["input_tokens"]
