"""The options that the native stream and OpenAI's routes share, over a scripted runner."""

import json

import pytest

from tests.support.models import load_tokenizer
from tests.support.server import joined
from tokenline.api.native.fields import StreamBody
from tokenline.api.openai.chat import ChatBody

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
ROUTES = {"/v1/stream": CHAT, "/v1/chat/completions": CHAT, "/v1/completions": {"prompt": "Hello"}}


def ids(text):
    return load_tokenizer().encode(text, add_special_tokens=False)


def chunks(reply):
    return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]


def texts(fake, **fields):
    """The reply's text on each of the three routes."""
    chat = fake.post("/v1/chat/completions", CHAT | fields).json()["choices"][0]["message"]
    completion = fake.post("/v1/completions", {"prompt": "Hello"} | fields).json()["choices"][0]
    return {joined(fake.stream(**CHAT, **fields)), chat["content"], completion["text"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking_token_budget": 7}, (True, None, 7)),
        ({"thinking_token_budget": -1}, (None, None, None)),
        ({"thinking_budget_tokens": 7, "reasoning_budget": 7.0}, (True, None, 7)),
        ({"reasoning_budget_tokens": 0}, (False, None, 0)),
        ({"enable_thinking": True, "thinking_budget": 7}, (True, None, 7)),
        ({"reasoning": {"max_tokens": 7}}, (True, None, 7)),
        ({"reasoning": {"effort": "low"}}, (True, "low", None)),
        ({"reasoning": {"enabled": False}}, (False, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, (True, None, 7)),
        ({"thinking": {"type": "disabled"}}, (False, None, None)),
        ({"thinking": True}, (True, None, None)),
    ],
)
def test_each_spelling_of_a_reasoning_control_is_read(fields, expected):
    native, chat = StreamBody.parse(CHAT | fields), ChatBody.parse(CHAT | fields)
    for request in (native.to_request(), chat.to_request(None)):
        assert (
            request.wants_reasoning,
            request.reasoning_effort,
            request.reasoning_budget,
        ) == expected


def test_reasoning_controls_do_nothing_to_a_model_that_cannot_reason(fake):
    fake.says("Hi there")
    assert joined(fake.stream(**CHAT, reasoning_budget=1, thinking=True)) == "Hi there"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "not both"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "not both"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": "[1"}}, "is no JSON object"),
        ({"structured_outputs": {"json": {"type": "what"}}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "not supported"),
        ({"structured_outputs": {"regx": "a"}}, "regx"),
        ({"guided_grammar": "start: ("}, "grammar is not valid"),
        ({"truncate_prompt_tokens": 0}, "should be -1, or at least 1"),
        ({"thinking_token_budget": 5, "reasoning_budget": 6}, "budget"),
        ({"suffix": "the end"}, "suffix"),
    ],
)
@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_option_is_refused_by_name(fake, route, fields, words):
    reply = fake.post(route, ROUTES[route] | fields)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_vllms_json_constraints_are_those_of_response_format(fake, route):
    schema = {"type": "object"}
    for fields in (
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"json_object": True}},
        {"structured_outputs": {"json": schema}},
        {"guided_json": json.dumps(schema)},
    ):
        assert fake.post(route, ROUTES[route] | fields).status_code == 200
    assert len({job.grammar.lark for job in fake.runner.jobs}) == 1


def test_a_stop_string_is_named_and_may_be_kept(fake):
    fake.says("one two three four")
    assert texts(fake, stop=["wo th", "x"]) == {"one t"}
    assert texts(fake, stop=["wo th", "x"], include_stop_str_in_output=True) == {"one two th"}
    assert fake.stream(**CHAT, stop=["x", "wo th"])[-2]["stop_string"] == "wo th"
    reply = fake.post("/v1/chat/completions", CHAT | {"stop": "wo th"})
    assert reply.json()["choices"][0]["stop_reason"] == "wo th"
    kept = texts(fake, stop_token_ids=ids(" two"), include_stop_str_in_output=True)
    assert kept == {"one two"}


def test_special_tokens_may_be_spelled_out(fake):
    fake.says("one<|im_start|>two<|im_end|>")
    assert texts(fake) == texts(fake, include_stop_str_in_output=True) == {"onetwo"}
    assert texts(fake, skip_special_tokens=False) == {"one<|im_start|>two"}
    assert texts(fake, skip_special_tokens=False, stop="<|im_start|>") == {"one"}
    everything = texts(fake, skip_special_tokens=False, include_stop_str_in_output=True)
    assert everything == {"one<|im_start|>two<|im_end|>"}


def test_token_ids_are_returned_where_vllm_puts_them(fake):
    fake.says("one two<|im_end|>")
    asked, written = {"return_token_ids": True}, fake.runner.script
    whole = fake.post("/v1/chat/completions", CHAT | asked).json()
    prompt_ids = fake.runner.jobs[0].prompt_ids
    assert (whole["prompt_token_ids"], whole["choices"][0]["token_ids"]) == (prompt_ids, written)
    first, *rest = chunks(fake.post("/v1/chat/completions", CHAT | asked | {"stream": True}))
    assert first["prompt_token_ids"] == prompt_ids
    assert [token for chunk in rest for token in chunk["choices"][0]["token_ids"]] == written
    assert fake.stream(**CHAT, **asked)[0]["prompt_token_ids"] == prompt_ids

    body = {"prompt": ["a b", "c"], "n": 2} | asked
    expected = [ids("a b"), ids("a b"), ids("c"), ids("c")]
    choices = fake.post("/v1/completions", body).json()["choices"]
    assert [(c["prompt_token_ids"], c["token_ids"]) for c in choices] == [
        (p, written) for p in expected
    ]
    parts = [c["choices"][0] for c in chunks(fake.post("/v1/completions", body | {"stream": True}))]
    firsts = sorted((c["index"], c["prompt_token_ids"]) for c in parts if "prompt_token_ids" in c)
    assert firsts == list(enumerate(expected))


def test_a_prompt_is_truncated_to_leave_room_for_the_reply(fake):
    fake.says("!")
    body = {"prompt": "one " * 5000 + "two three", "max_tokens": 48}
    assert fake.stream(**body, truncate_prompt_tokens=-1)[0]["prompt_tokens"] == 2000
    reply = fake.post("/v1/completions", body | {"truncate_prompt_tokens": 2, "echo": True})
    assert reply.json()["choices"][0]["text"] == " two three!"
    refusal = fake.post("/v1/stream", body | {"truncate_prompt_tokens": 2001}).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "fields",
    [
        {"user": 7},
        {"think": True},
        {"reasoning_format": "none"},
        {"reasoning_budget_message": "Enough."},
        {"thinking_budget_message": "Enough."},
        {"guided_decoding_backend": "outlines"},
        {"thinking": {"type": "enabled", "clear_thinking": False}},
    ],
)
def test_other_servers_fields_are_not_taken_for_slips_of_ours(fake, fields):
    assert fake.post("/v1/chat/completions", CHAT | fields).status_code == 200
