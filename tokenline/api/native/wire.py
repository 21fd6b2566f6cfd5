"""Events as the lines of the native stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from typing import Any

from tokenline.api.fields.text import ID_BYTES
from tokenline.api.ignored import listed
from tokenline.api.replies import dump, dump_rendered, finite, json_size
from tokenline.api.streaming import Chunks, Framing
from tokenline.errors import TokenlineError
from tokenline.events import Completion, Delta, Event, Start, TokenLogprob, Usage

NDJSON = "application/x-ndjson"


def framing(first_seq: int = 0) -> Framing:
    """For lines whose first has that `seq`."""

    def error_line(error: TokenlineError, num_sent: int) -> str:
        return dump({"type": "error", "seq": first_seq + num_sent, "error": error.body()}) + "\n"

    return Framing(NDJSON, '{"type":"ping"}\n', error_line)


async def wire_lines(events: AsyncGenerator[Event, None], *, prompt_ids: bool = False) -> Chunks:
    """`prompt_ids` puts them in the start event."""
    seq = 0
    async with aclosing(events):
        async for event in events:
            size = json_size([event]) if isinstance(event, Delta) else 0
            if prompt_ids and isinstance(event, Start):
                size = ID_BYTES * len(event.prompt_ids)
            yield await dump_rendered(size, partial(wire_event, event, seq, prompt_ids)) + "\n"
            seq += 1


def wire_event(event: Event, seq: int, prompt_ids: bool = False) -> dict[str, Any]:
    if isinstance(event, Delta):
        return {"type": "delta", "seq": seq, "index": event.index, "offset": event.offset} | (
            _choice_fields(event)
        )
    if isinstance(event, Start):
        return {
            "type": "start",
            "seq": seq,
            "id": event.id,
            "model": event.model,
            "adapter": event.adapter,
            "prompt_tokens": len(event.prompt_ids),
            **_start_fields(event, prompt_ids),
        } | ({"ignored": listed(event.ignored)} if event.ignored else {})
    return {"type": "done", "seq": seq, "usage": _usage(event.usage)}


def wire_completion(completion: Completion, *, prompt_ids: bool = False) -> dict[str, Any]:
    return {
        "id": completion.start.id,
        "choices": [{"index": c.index} | _choice_fields(c) for c in completion.choices],
        "usage": _usage(completion.usage),
        **_start_fields(completion.start, prompt_ids),
    }


def _start_fields(start: Start, prompt_ids: bool) -> dict[str, Any]:
    fields = {
        "adapter_digest": start.adapter_digest,
        "adapter_version": start.adapter_version,
        "prompt_token_ids": start.prompt_ids if prompt_ids else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _usage(usage: Usage) -> dict[str, int]:
    counts = asdict(usage)
    if not usage.reasoning_tokens:
        del counts["reasoning_tokens"]
    return counts


def _choice_fields(delta: Delta) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": delta.text,
        "token_ids": delta.token_ids,
        "finish_reason": delta.finish_reason,
    }
    if delta.logprobs is not None:
        fields["logprobs"] = (
            _logprob(entry) | {"top": [_logprob(other) for other in entry.top]}
            for entry in delta.logprobs
        )
    if delta.stop_string is not None:
        fields["stop_string"] = delta.stop_string
    if delta.reasoning:
        fields["reasoning"] = delta.reasoning
    if delta.tool_calls:
        fields["tool_calls"] = [asdict(call) for call in delta.tool_calls]
    return fields


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    fields = {"token_id": entry.token_id, "text": entry.text, "logprob": finite(entry.logprob)}
    is_part_of_a_character = entry.text.encode() != entry.piece
    return fields | {"bytes": list(entry.piece)} if is_part_of_a_character else fields
