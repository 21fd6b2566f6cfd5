"""A model with a remote-code tiktoken tokenizer, behind a real server."""

import json

import pytest

from tests.support.glm import WEATHER_CHAT, save_glm_like_model
from tests.support.server import serve


@pytest.fixture(scope="module")
def glm(backend, tmp_path_factory):
    folder = save_glm_like_model(tmp_path_factory.mktemp("glm"), missing_byte=7)
    with serve(
        model=folder,
        served_model_name="glm",
        backend=backend,
        trust_remote_code=True,
        dtype="float32",
        kv_cache_bytes="64MiB",
    ) as running:
        yield running


def test_a_chinese_system_prompt_with_a_weather_tool_is_answered(glm):
    body = {**WEATHER_CHAT, "max_tokens": 24, "temperature": 0}
    events = glm.stream(**body)
    assert events[-1]["type"] == "done"
    reply = glm.post("/v1/chat/completions", {"model": "glm", **body})
    assert reply.status_code == 200, reply.text
    text = "".join(event.get("text", "") for event in events)
    assert text
    assert reply.json()["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_even_a_random_model_makes_a_valid_call_when_forced(glm, backend, tool_choice):
    body = {**WEATHER_CHAT, "tool_choice": tool_choice, "max_tokens": 400, "seed": 0}
    # Biased against white space, and toward closing the list, so that the reply is short.
    tokens = {c: glm.post("/tokenize", {"prompt": c}).json()["tokens"][-1] for c in " \t\r\n]"}
    bias = {token: 20 if char == "]" else -20 for char, token in tokens.items()}
    reply = glm.post("/v1/chat/completions", {"model": "glm", **body, "logit_bias": bias})
    if backend == "vllm":  # its grammars need a fast tokenizer, and it must say so
        assert reply.status_code == 400
        assert "tokenizer" in reply.json()["error"]["message"]
        return
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls"
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) in ({"city": "北京"}, {"city": "台北"})


def test_a_panic_in_the_tokenizer_gets_a_shaped_error_and_the_service_goes_on(glm):
    reply = glm.post("/v1/stream", {"prompt": "ring \a", "max_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "tokenizer_error")
    assert glm.stream(prompt="ring", max_tokens=1)[-1]["type"] == "done"
