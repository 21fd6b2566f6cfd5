"""Refusals come in Anthropic's shape, from the routes and from the guards before them."""

import re

import anthropic
import httpx
import pytest

from tests.api.anthropic.test_replies import HELLO, WEATHER
from tests.support.fake import serve_fake
from tests.support.sdk import anthropic_sdk

USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
UNTYPED = {"name": "f", "strict": True, "input_schema": {"properties": {"a": {"type": "word"}}}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


def refusal(response):
    error = anthropic.types.ErrorResponse.model_validate_json(response.text, strict=True).error
    return response.status_code, error.type, error.message


def said(role, content):
    return {"messages": [{"role": role, "content": content}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens is needed"),
        ({"messages": []}, "messages"),
        ({"n": 2}, "n: should be 1"),
        ({"stop_sequence": ["a"]}, "did you mean stop_sequences?"),
        ({"system": 7}, "system: should be a string or a list of blocks"),
        (said("user", ["Hi"]), "content: should be a string or a list of blocks"),
        (said("user", [{"type": ["text"]}]), "is not supported"),
        (said("user", [{"type": "text"}]), "text is needed"),
        (said("user", [IMAGE]), "images are not supported, as this model reads only text"),
        (said("assistant", "{") | {"output_format": FORMAT}, "cannot go with a prefill"),
        (
            {"tools": [{"type": "bash_20250124"}, UNTYPED]},
            "tools[1].input_schema.properties.a.type",
        ),
        (said("user", [PDF]), "source.type"),
        (said("user", [USE]), "user cannot hold tool_use"),
        (said("user", [RESULT] * 5000), "TOKENLINE_MAX_MESSAGES"),
        (said("assistant", [USE]), "needs a tool_result"),
        (said("assistant", ""), "messages is empty"),
        ({"tools": [{"name": "weather"}]}, "needs a name and an input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "needs a name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, "not among the tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "format.schema is needed"),
    ],
)
def test_a_bad_request_gets_400_and_the_cause_even_when_streamed(fake, fields, cause):
    status, kind, message = refusal(fake.post("/v1/messages", HELLO | {"stream": True} | fields))
    assert (status, kind) == (400, "invalid_request_error")
    assert cause in message


def test_an_overflow_is_worded_as_claude_code_knows_it_and_can_still_be_counted(fake):
    def overflow(fields):
        _, _, message = refusal(fake.post("/v1/messages", HELLO | fields))
        found = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", message)
        return int(found[1]), int(found[2])

    def count(fields):
        return fake.post("/v1/messages/count_tokens", fields).json()["input_tokens"]

    long = said("user", "word " * 3000)
    assert overflow(long) == (count(long), 2048)
    full = said("user", "word " * (3000 - count(long) + 2048))
    assert overflow(full) == (2048, 2047)
    assert overflow(said("user", "word " * 300_000))[1] == 2048


def test_other_refusals_have_anthropics_types(fake):
    url = f"{fake.url}/v1/messages"
    assert refusal(httpx.post(url, content="{"))[:2] == (400, "invalid_request_error")
    assert refusal(httpx.get(url))[:2] == (405, "invalid_request_error")
    assert refusal(httpx.post(f"{url}/batches"))[:2] == (404, "not_found_error")
    foreign = httpx.post(url, json=HELLO, headers={"Origin": "http://elsewhere.test"})
    assert refusal(foreign)[:2] == (403, "permission_error")
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        status, kind, message = refusal(fake.post(path, HELLO | {"model": "claude"}))
        assert (status, kind, message[:14]) == (404, "not_found_error", "model 'claude'")
    fake.runner.ready = False
    assert refusal(httpx.post(url, json=HELLO))[:2] == (503, "overloaded_error")


def test_the_guards_take_the_sdks_key_and_refuse_in_its_shape():
    with serve_fake(api_key="secret", max_body_bytes=4096) as server:
        client, stranger = anthropic_sdk(server, api_key="secret"), anthropic_sdk(server)
        assert client.messages.create(**HELLO).stop_reason == "end_turn"
        for ask in (lambda: stranger.messages.create(**HELLO), stranger.models.list):
            with pytest.raises(anthropic.AuthenticationError) as refused:
                ask()
            assert refusal(refused.value.response)[1] == "authentication_error"
        with pytest.raises(anthropic.APIStatusError) as refused:
            client.messages.create(**HELLO | said("user", "word " * 1000))
        assert refused.value.body["error"]["type"] == "request_too_large"
