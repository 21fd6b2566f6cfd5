"""What real applications send: fields that we do not know, and options in every spelling."""

import json
import logging
from urllib.parse import unquote

import httpx
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

from tests.support.dialects import DIALECTS
from tests.support.fake import serve_fake
from tests.support.models import load_tokenizer
from tokenline.api import ignored
from tokenline.api.openai.chat import ChatBody

HEADER = "X-Tokenline-Ignored"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/generate": {"prompt": "a"},
    "/v1/generate": {"prompt": "a"},
    "/v1/generate_stream": {"prompt": "a"},
    "/v1/helpers/messages": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]


def ask(server, path=CHAT, **fields):
    return server.post(path, BODIES[path] | fields)


def named(reply):
    assert reply.status_code == 200, reply.text
    return [unquote(name) for name in reply.headers.get(HEADER, "").split(", ") if name]


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_ignored_and_named(fake, path):
    assert HEADER not in ask(fake, path, nothing=None).headers
    assert named(ask(fake, path, trace={"a": 1})) == ["trace"]


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_at_any_depth_leave_the_job_as_it_was(fake, stream):
    def chat(**extra):
        call = {"id": "1", "function": {"name": "clock", "arguments": "{}", **extra}, **extra}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Hi", **extra}], **extra},
            {"role": "assistant", "tool_calls": [call], **extra},
            {"role": "tool", "tool_call_id": "1", "content": "noon", **extra},
        ]
        tools = [{"function": {"name": "clock", **extra}, **extra}]
        return ask(fake, messages=messages, tools=tools, stream=stream, stream_options=extra)

    assert named(chat()) == []
    places = ["messages[0]", "messages[0].content[0]", "messages[1].tool_calls[0]"]
    places += ["messages[1].tool_calls[0].function", "tools[0]", "tools[0].function"]
    assert sorted(named(chat(cache_control={"type": "ephemeral"}))) == sorted(
        f"{place}.cache_control" for place in [*places, "stream_options"]
    )
    assert fake.runner.jobs[0] == fake.runner.jobs[1]


def test_openllms_grouped_options_are_named_too(fake):
    reply = ask(fake, "/v1/generate", llm_config={"generation_config": {"colour": 1}})
    assert named(reply) == ["llm_config.colour"]


def test_the_native_stream_refuses_an_unknown_field_at_any_depth(fake):
    reply = fake.post("/v1/stream", {"messages": [HELLO[0] | {"id": "1"}]})
    assert reply.json()["error"]["param"] == "messages[0].id"


def test_a_name_stays_text_and_is_logged_once(fake, caplog):
    name = "a\r\nSet-Cookie: 東, %41\x1b"
    for _ in range(2):
        assert named(ask(fake, **{name: 1})) == [name]
    [line] = [record.getMessage() for record in caplog.records if "Cookie" in record.getMessage()]
    assert line.isprintable()


@pytest.mark.parametrize("name", ["x", "🦩" * 300], ids=["many", "long"])
def test_the_header_fits_a_proxys_buffer(fake, name):
    reply = ask(fake, **{f"{name}{i}": 1 for i in range(400)})
    assert named(reply)[-1] == "..."
    assert len(reply.headers[HEADER]) < 1500


def test_the_log_ends_at_its_bound(caplog):
    log = ignored.IgnoredLog()
    with caplog.at_level(logging.WARNING):
        for i in range(1000):
            log.note([f"field{i}", f"messages[{i}].id"])
    assert len(caplog.records) == 255


def test_a_page_on_another_site_can_read_the_header():
    with serve_fake(allowed_origins="https://a.example") as server:
        reply = httpx.post(
            server.url + CHAT, json=BODIES[CHAT] | {"x": 1}, headers={"Origin": "https://a.example"}
        )
    assert HEADER in reply.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    ("path", "name", "meant"),
    [
        (CHAT, "temprature", "temperature"),
        (CHAT, "tempratrue", "temperature"),
        (CHAT, "maxTokens", "max_tokens"),
        (CHAT, "max_token", "max_tokens"),
        (CHAT, "max_new_tokens", "max_tokens"),
        (CHAT, "topP", "top_p"),
        (CHAT, "stpo", "stop"),
        (CHAT, "tool", "tools"),
        (CHAT, "N", "n"),
        ("/v1/completions", "steam", "stream"),
        ("/generate", "frequence_penalty", "frequency_penalty"),
        ("/v1/generate", "temperature", "llm_config.temperature"),
        ("/tokenize", "promt", "prompt"),
    ],
)
def test_a_near_miss_gets_400_with_a_hint(fake, path, name, meant):
    error = ask(fake, path, **{name: 1}).json()["error"]
    assert (error["code"], error["param"]) == ("unknown_field", name)
    assert f"did you mean {meant}?" in error["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/generate", "/tokenize"])
def test_other_servers_fields_are_no_near_misses(fake, path):
    names = ["top_a", "models", "usage", "max_retries", "prompt_id", "priority"]
    names += ["request_id", "stream_interval", "stream_timeout", "max_input_tokens"]
    assert named(ask(fake, path, **dict.fromkeys(names, 1))) == names


@pytest.mark.parametrize(
    ("path", "params"), [(CHAT, chat_params), ("/v1/completions", completion_create_params)]
)
def test_every_field_of_the_openai_sdk_is_known(fake, path, params):
    for name in params.CompletionCreateParamsBase.__annotations__:
        reply = ask(fake, path, **{name: {"odd": "value"}})
        assert name not in reply.headers.get(HEADER, "").split(", ")
        assert "unknown_field" not in reply.text


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/generate", "/v1/generate"])
@pytest.mark.parametrize(
    "option",
    [
        {"bad_words": ["a"]},
        {"allowed_token_ids": [1]},
        {"chat_template": "a"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_would_change_the_result_is_refused(fake, path, option):
    error = ask(fake, path, **option).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_value", *option)


@pytest.mark.parametrize(
    ("path", "option"),
    [
        (CHAT, {"adapter": "formal"}),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
        ("/v1/completions", {"tools": TOOLS}),
        ("/generate", {"response_format": {"type": "json_object"}}),
    ],
)
def test_an_option_of_another_route_is_refused(fake, path, option):
    assert ask(fake, path, **option).json()["error"]["code"] == "unsupported_value"


def test_options_pass_at_the_values_where_they_do_nothing(fake):
    assert named(ask(fake, bad_words=[], return_token_ids=False, documents=[], best_of=1)) == []


def test_text_and_refusal_parts_are_joined_by_a_line_feed(fake):
    parts = [{"type": "text", "text": "Well."}, {"type": "refusal", "refusal": "No."}]
    ask(fake, messages=[*HELLO, {"role": "assistant", "content": parts}, *HELLO])
    assert "Well.\nNo." in load_tokenizer().decode(fake.runner.jobs[0].prompt_ids)


def test_chat_options_reach_the_request():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    schema = {"name": "a", "schema": {"type": "object"}, "strict": True}
    request = ChatBody.parse(
        {"messages": HELLO, "tools": TOOLS, "tool_choice": choice, "reasoning_effort": "none"}
        | {"response_format": {"type": "json_schema", "json_schema": schema}}
    ).to_request(None)
    assert (request.tool_choice, request.allowed_tools) == ("required", ["clock"])
    assert (request.reasoning_effort, request.strict_schema) == ("none", True)


@pytest.mark.parametrize(("allowed", "words"), [(TOOLS[1:], "'clock'"), ([], "allows no tool")])
def test_allowed_tools_must_be_on_offer(fake, allowed, words):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": allowed}}
    assert words in ask(fake, tools=TOOLS[:1], tool_choice=choice).json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_what_a_grammar_leaves_out_is_named_unless_the_schema_is_strict(fake, path, stream):
    def send(strict):
        schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
        wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        body = {"prompt": "a", "response_format": wanted}
        return fake.post(path, body if path == "/v1/stream" else body | {"stream": stream})

    [name] = named(reply := send(strict=False))
    assert "uniqueItems" in name
    if path == "/v1/stream":
        assert json.loads(reply.text.splitlines()[0])["ignored"] == [reply.headers[HEADER]]
    assert send(strict=True).status_code == 400


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_whole_number_may_be_written_with_a_point(fake, dialect):
    def send(number):
        fields = {name: number(3) for name in ("max_tokens", "min_tokens", "top_k", "seed")}
        fields |= {"n": number(1), "stop_token_ids": [number(7)]}
        return fake.post(*DIALECTS[dialect].request("a", False, fields)).status_code

    assert [send(int), send(float), send(lambda value: value + 0.5)] == [200, 200, 400]
    assert repr(fake.runner.jobs[0]) == repr(fake.runner.jobs[1])


def test_token_ids_may_be_written_with_a_point(fake):
    ask(fake, "/v1/completions", prompt=[[5.0, 6]])
    assert repr(fake.runner.jobs[0].prompt_ids) == "[5, 6]"


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [5] * 2048}, {"prompt": [5] * 3000}, {"prompt": " " * 10**6}, {"max_tokens": 2048}],
    ids=["no room", "long", "huge", "max_tokens"],
)
def test_an_overflow_has_the_words_that_litellm_looks_for(fake, fields):
    message = ask(fake, "/v1/completions", **fields).json()["error"]["message"]
    assert "this model's maximum context length is 2048" in message.lower()
