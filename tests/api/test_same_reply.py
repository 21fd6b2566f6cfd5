"""Every dialect gives the same reasoning, text and calls, wherever the reply is cut."""

import json

import pytest
from pydantic_core import from_json

from tests.support import messages, responses
from tests.support.dialects import DIALECTS, ask, sse_events

CHAT = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "say", "parameters": {"type": "object"}}
TEXT = "風\u2028🦩\x85\0 \n\ndata: [DONE]"
WRITTEN = f'<think>뷁?</think>{TEXT}<tool_call>{{"name":"say","arguments":{{"a":"é"}}}}</tool_call>'


def joined(parts, text_key, arguments_of):
    calls = (call for part in parts for call in part.get("tool_calls", ()))
    reasoning, text = ("".join(p.get(key) or "" for p in parts) for key in ("reasoning", text_key))
    return reasoning, text, parsed("".join(map(arguments_of, calls)))


def parsed(arguments):
    return [from_json(arguments, allow_partial=True)] if arguments else []


def native(server, _, limit, stop):
    body = {"messages": CHAT, "tools": [{"function": FUNCTION}], "max_tokens": limit, "stop": stop}
    events = map(json.loads, server.post("/v1/stream", body).iter_lines())
    return joined(list(events), "text", lambda call: call["arguments"])


def chat(server, stream, limit, stop):
    body = {"messages": CHAT, "tools": [{"function": FUNCTION}], "max_tokens": limit, "stop": stop}
    reply = server.post("/v1/chat/completions", body | {"stream": stream})
    chunks = sse_events(reply) if stream else [reply.json()]
    parts = [chunk["choices"][0]["delta" if stream else "message"] for chunk in chunks]
    return joined(parts, "content", lambda call: call["function"]["arguments"])


def anthropic(server, stream, limit, stop):
    tools = [{"name": "say", "input_schema": FUNCTION["parameters"]}]
    got = messages.create(server, stream=stream, tools=tools, max_tokens=limit, stop_sequences=stop)
    inputs = [block.input for block in got.content if block.type == "tool_use"]
    return messages.text_of(got, "thinking"), messages.text_of(got), inputs


def openai_responses(server, stream, limit, stop):
    fields = {"tools": [{"type": "function", **FUNCTION}], "max_output_tokens": limit, "stop": stop}
    items = responses.written(responses.respond(server, stream=stream, **fields))
    reasoning, text, arguments = (
        "".join(part for kind, part in items if kind == wanted)
        for wanted in ("reasoning", "message", "function_call")
    )
    return reasoning, text, parsed(arguments)


@pytest.mark.parametrize("cut_by", ["limit", "stop string"])
def test_at_every_cut_each_dialect_gives_the_native_reply(thinker, cut_by):
    thinker.says(WRITTEN)
    cuts = [(limit, []) for limit in range(1, len(thinker.runner.script) + 2)]
    if cut_by == "stop string":
        cuts = [(99, [TEXT[start:]]) for start in range(len(TEXT))]
    assert native(thinker, True, 99, []) == ("뷁?", TEXT, [{"a": "é"}])
    for cut in cuts:
        expected = native(thinker, True, *cut)
        for dialect in (chat, anthropic, openai_responses):
            for stream in (False, True):
                assert dialect(thinker, stream, *cut) == expected, (dialect, stream, cut)
    assert len({tuple(job.prompt_ids) for job in thinker.runner.jobs}) == 1


def test_at_every_cut_each_dialect_continues_a_prompt_with_the_native_text(fake):
    fake.says(" 風\u2028🦩")
    for limit in range(1, len(fake.runner.script) + 2):
        expected = "".join(e.get("text", "") for e in fake.stream(prompt="Hi", max_tokens=limit))
        for dialect in DIALECTS:
            for stream in (False, True):
                assert ask(fake, dialect, "Hi", stream=stream, max_tokens=limit) == expected
