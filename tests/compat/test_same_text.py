"""One prompt gives one text in every dialect, BentoML's own clients included."""

import json

import bentoml
import pytest

from tests.support.dialects import DIALECTS, ask
from tests.support.server import joined

PROMPT = "你是一個人工智慧助理</s>USER: 東北季風如何影響台灣氣候？</s>ASSISTANT:"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def text(server):
    native = joined(server.stream(prompt=PROMPT, **GREEDY))
    assert not native.isascii()
    return native


def events_of(chunks):
    """BentoML hands over network reads, which may hold any part of any number of lines."""
    return [json.loads(line) for line in "".join(chunks).splitlines()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_gives_the_native_text(server, text, dialect, stream):
    assert ask(server, dialect, PROMPT, stream=stream, **GREEDY) == text


def test_bentomls_sync_client_gives_the_native_text(server, text):
    with bentoml.SyncHTTPClient(server.url, timeout=300) as client:
        whole = client.generate(prompt=PROMPT, **GREEDY)
        events = events_of(client.generate_stream(prompt=PROMPT, **GREEDY))

    assert whole["choices"][0]["text"] == joined(events) == text
    assert whole["choices"][0]["token_ids"] == joined(events, "token_ids")
    assert whole["usage"]["completion_tokens"] == events[-1]["usage"]["completion_tokens"]


async def test_bentomls_async_client_gives_the_native_text(server, text):
    async with bentoml.AsyncHTTPClient(server.url, timeout=300) as client:
        whole = await client.generate(prompt=PROMPT, **GREEDY)
        chunks = [chunk async for chunk in client.generate_stream(prompt=PROMPT, **GREEDY)]
    assert whole["choices"][0]["text"] == joined(events_of(chunks)) == text


def test_bentomls_client_learns_the_cause_of_a_refusal(server):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "adapter": "missing"}
    with bentoml.SyncHTTPClient(server.url, timeout=300) as client:
        with pytest.raises(bentoml.exceptions.BentoMLException, match="model_not_found"):
            client.generate(**fields)
        (event,) = events_of(client.generate_stream(**fields))
    assert (event["type"], event["error"]["code"]) == ("error", "model_not_found")
