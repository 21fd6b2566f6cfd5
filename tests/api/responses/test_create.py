"""What a response holds, and the events that it arrives in."""

import json

import httpx
import openai
import pydantic
import pytest

from tests.support.fake import serve_fake
from tests.support.models import SMOL, load_tokenizer
from tests.support.responses import events_of, respond, written
from tests.support.sdk import sdk
from tokenline.errors import UnavailableError

both_ways = pytest.mark.parametrize("stream", [False, True])
TEXT = "東北季風\u2028brings 🌧️\r\n\n rain."


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(
        "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}"
        "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    with serve_fake(chat_template=template) as server:
        yield server


def last_prompt(server):
    return load_tokenizer().decode(server.runner.jobs[-1].prompt_ids)


@both_ways
def test_a_response_has_the_text_and_the_usage(fake, stream):
    fake.says(TEXT)
    response = respond(fake, stream=stream, instructions="Be brief.", metadata={"a": "b"})

    assert written(response) == [("message", TEXT)]
    assert (response["status"], response["model"]) == ("completed", SMOL)
    assert (response["instructions"], response["metadata"]) == ("Be brief.", {"a": "b"})
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    prompt = load_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert last_prompt(fake) == prompt
    usage = response["usage"]
    assert usage["input_tokens"] == len(fake.runner.jobs[-1].prompt_ids)
    assert usage["output_tokens"] == len(fake.runner.script) + 1


def test_at_every_cut_the_text_is_the_native_one_and_the_response_is_incomplete(fake):
    fake.says("雨 🌧️ a")
    for limit in range(len(fake.runner.script) + 1):
        events = fake.stream(messages=[{"role": "user", "content": "Hi"}], max_tokens=limit)
        text = "".join(event.get("text", "") for event in events)
        response = respond(fake, stream=bool(limit % 2), max_output_tokens=limit)
        assert written(response) == [("message", text)]
        assert response["status"] == response["output"][0]["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_limit_beyond_the_context_is_cut_to_fit(fake):
    usage = respond(fake, max_output_tokens=10**9)["usage"]
    assert fake.runner.jobs[-1].max_tokens == 2048 - usage["input_tokens"]


@both_ways
def test_a_prompt_beyond_the_context_is_known_by_its_code(fake, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk(fake).responses.create(input="word " * 3000, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


@both_ways
def test_logprobs_spell_the_text(fake, stream):
    fake.says(TEXT)
    response = respond(fake, stream=stream, top_logprobs=2)
    entries = response["output"][0]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == TEXT
    assert {(entry["logprob"], len(entry["top_logprobs"])) for entry in entries} == {(-0.5, 2)}


@both_ways
def test_reasoning_is_an_item_of_its_own(thinker, stream):
    thinker.says("Let me see.</think>\n\nFour.")
    response = respond(thinker, stream=stream, include=["message.output_text.logprobs"])

    assert written(response) == [("reasoning", "Let me see."), ("message", "Four.")]
    usage = response["usage"]
    assert 4 <= usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"] - 2
    entries = response["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in entries) == "Four."


def test_reasoning_that_is_sent_back_or_stored_reaches_the_template(thinker):
    thinker.says("Hm.</think>Four.")
    first = respond(thinker)
    question, again = ({"role": "user", "content": text} for text in ("Hi", "Sure?"))
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for body in (
        {"input": [question, *first["output"], again]},
        {"input": [question, *references, again]},
        {"input": "Sure?", "previous_response_id": first["id"]},
    ):
        respond(thinker, **body)
        assert last_prompt(thinker) == "[|Hi][Hm.|Four.][|Sure?]<think>"


@pytest.mark.parametrize("off", [{"reasoning": {"effort": "none"}}, {"thinking": False}])
def test_reasoning_can_be_turned_off(thinker, off):
    thinker.says("Four.")
    assert written(respond(thinker, **off)) == [("message", "Four.")]
    assert last_prompt(thinker).endswith("</think>")


def test_a_budget_closes_the_reasoning(thinker):
    thinker.says("one two three four five six")
    response = respond(thinker, thinking_token_budget=2, max_output_tokens=12)
    assert [kind for kind, _ in written(response)] == ["reasoning", "message"]
    assert written(response)[0][1].strip() == "one two"


def test_the_sdk_parses_a_typed_answer(fake):
    class City(pydantic.BaseModel):
        name: str

    fake.says('{"name": "Taipei"}')
    with sdk(fake).responses.stream(model=SMOL, input="Hi", text_format=City) as stream:
        assert stream.get_final_response().output_parsed == City(name="Taipei")
    assert fake.runner.jobs[-1].grammar is not None


def test_a_salt_reaches_the_job_and_a_cache_key_divides_nothing(fake):
    for fields in ({}, {"prompt_cache_key": "k", "user": "me"}, {"cache_salt": "s"}):
        respond(fake, **fields)
    plain, keyed, salted = (job.cache_salt for job in fake.runner.jobs)
    assert plain == keyed != salted


def test_a_failure_ends_the_stream_and_is_stored(fake):
    fake.runner.script = [100, UnavailableError("the engine died")]
    *_, error, failed = events_of(fake.post("/v1/responses", {"input": "Hi", "stream": True}))
    assert (error["type"], error["code"], failed["type"]) == (
        "error",
        "not_ready",
        "response.failed",
    )
    stored = sdk(fake).responses.retrieve(failed["response"]["id"])
    assert (stored.status, stored.error.message) == ("failed", "the engine died")

    with pytest.raises(openai.APIError, match="the engine died"):
        list(sdk(fake).responses.create(input="Hi", stream=True))
    assert fake.post("/v1/responses", {"input": "Hi"}).status_code == 503


def test_what_is_passed_over_is_named(fake):
    body = {
        "input": [
            {"type": "web_search_call", "id": "ws_1", "action": {}},
            {"role": "user", "content": [{"type": "input_text", "text": "Hi", "colour": "red"}]},
        ],
        "tools": [{"type": "web_search", "filters": {}}],
        "text": {"verbosity": "low"},
        "truncation": "auto",
    }
    reply = fake.post("/v1/responses", body)
    assert reply.json()["tools"] == []
    assert set(reply.headers["X-Tokenline-Ignored"].split(", ")) == {
        "input[0].web_search_call",
        "input[1].content[0].colour",
        "tools[0].web_search",
        "text.verbosity",
        "truncation",
    }


def test_a_number_that_a_response_could_not_repeat_is_refused(fake):
    body = '{"input": "Hi", "tools": [{"name": "f", "parameters": {"maximum": 1e999}}]}'
    reply = httpx.post(f"{fake.url}/v1/responses", content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools[0].parameters")


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"input": []}, 400, "input"),
        ({"input": 3}, 400, "input"),
        ({"input": ["Hi"]}, 400, "input[0]"),
        ({"input": [{"type": ["x"]}]}, 400, "input[0]"),
        ({"input": [{"type": "compaction"}]}, 400, "input[0]"),
        ({"input": [{"role": "robot", "content": ""}]}, 400, "input[0].role"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, 400, "input[0].content[0]"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, 400, "input[0].call_id"),
        ({"input": [{"id": "msg_1"}]}, 404, "input[0].id"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools[0].name"),
        ({"tools": [{"type": {}, "name": "f"}]}, 400, "tools[0].type"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "f"}}, 400, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, 400, "guided_regex"),
        ({"background": True, "store": False}, 400, "store"),
        ({"conversation": "conv_1"}, 400, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, 400, "prompt"),
        ({"max_output_token": 5}, 400, "max_output_token"),
        ({"metadata": {"a": 1}}, 400, "metadata"),
        ({"n": 2}, 400, "n"),
        ({"model": "missing"}, 404, "model"),
        ({"previous_response_id": "resp_1"}, 404, "previous_response_id"),
    ],
    ids=json.dumps,
)
def test_a_bad_request_is_refused_by_its_field(fake, body, status, param):
    reply = fake.post("/v1/responses", {"input": "Hi", "stream": True} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert not fake.runner.jobs
