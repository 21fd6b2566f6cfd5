"""Reading `/v1/responses` as a strict client would, with OpenAI's SDK as the judge of shapes."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_ENDS = {"response.completed", "response.incomplete", "response.failed"}
_TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def checked(reply):
    """The JSON of a whole response."""
    assert reply.status_code == 200, reply.text
    Response.model_validate_json(reply.content, strict=True)
    return reply.json()


def parse_events(lines):
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            data = line.removeprefix("data: ")
            assert _EVENT.validate_json(data, strict=True).type == name
            yield json.loads(data)


def events_of(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    return list(parse_events(reply.iter_lines()))


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["arguments" if item["type"] == "function_call" else "input"]


def written(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def final_response(events):
    """Checks that the events come in order, and add up to the response in the last of them."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *rest, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert created["response"]["output"] == [] and last["type"] in _ENDS
    assert [e["output_index"] for e in rest] == sorted(e["output_index"] for e in rest)
    assert {e["output_index"] for e in rest} == set(range(len(last["response"]["output"])))
    for index, item in enumerate(last["response"]["output"]):
        _check_item([event for event in rest if event["output_index"] == index], item)
    return last["response"]


def _check_item(events, item):
    added, *middle, done = events
    assert (added["type"], text_of(added["item"])) == ("response.output_item.added", "")
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert {added["item"]["id"], *(event["item_id"] for event in middle)} == {item["id"]}
    if "content" in item:
        part_added, *middle, part_done = middle
        assert (part_added["type"], part_added["part"]["text"]) == (
            "response.content_part.added",
            "",
        )
        assert (part_done["type"], [part_done["part"]]) == (
            "response.content_part.done",
            item["content"],
        )
    *deltas, text_done = middle
    kind = f"response.{_TEXT_EVENTS[item['type']]}"
    assert all(event["type"] == f"{kind}.delta" for event in deltas)
    assert "".join(event["delta"] for event in deltas) == text_of(item)
    assert text_done["type"] == f"{kind}.done" and text_of(item) in text_done.values()


def respond(server, *, stream=False, headers=None, **body):
    """One checked response, whether it was streamed or not."""
    reply = server.post("/v1/responses", {"input": "Hi", "stream": stream} | body, headers=headers)
    return final_response(events_of(reply)) if stream else checked(reply)
