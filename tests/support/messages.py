"""Reading Anthropic's dialect as a strict client would, with the SDK's own types."""

import functools
import json
import re

import pydantic
from anthropic import types
from anthropic.lib.streaming._messages import accumulate_event

_ORDER = re.compile(
    r"message_start( content_block_start( content_block_delta)+ content_block_stop)*"
    r" message_delta message_stop"
)
_adapter = functools.cache(pydantic.TypeAdapter)


def validated(kind, text):
    """No type is coerced, and no field is unknown to the SDK."""
    return _adapter(kind).validate_json(text, strict=True, extra="forbid")


def named_events(response):
    """The data of each event, which must have the event's name as its type."""
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def joined_message(response):
    """The message that the SDK makes of a stream, whose events and their order are checked."""
    events = [event for event in named_events(response) if event != {"type": "ping"}]
    assert _ORDER.fullmatch(" ".join(event["type"] for event in events))
    message, buffers = None, {}
    for data in events:
        event = validated(types.RawMessageStreamEvent, json.dumps(data))
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
        assert data.get("index") in (None, len(message.content) - 1)
    return validated(types.Message, message.to_json())


def create(server, *, stream=False, headers=None, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 500, "stream": stream}
    response = server.post("/v1/messages?beta=true", body | fields, headers=headers)
    assert response.status_code == 200, response.text
    return joined_message(response) if stream else validated(types.Message, response.text)


def text_of(message, kind="text"):
    return "".join(getattr(block, kind) for block in message.content if block.type == kind)
