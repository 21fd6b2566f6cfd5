"""Turns the engine's events into a message: its stream of events, and the whole of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

from tokenline.api.anthropic.signature import signature
from tokenline.api.replies import Json, dump
from tokenline.events import Delta, Event, Start, ToolCallDelta, Usage

Kind = Literal["thinking", "text", "tool_use"]

PING = {"type": "ping"}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "cancelled": "max_tokens",  # as in the other dialects, it tells of a reply that was cut short
}
_DELTAS = {  # each kind's type of delta, and the field that holds its text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    kind: Kind
    call: ToolCallDelta | None = None  # its first part
    pieces: list[str] = field(default_factory=list)

    def content(self, text: str) -> Json:
        if call := self.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(text)}
        if self.kind == "thinking":
            return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "text", "text": text}


class MessageWriter:
    """Builds one message from the engine's events, with its blocks in the order written."""

    def __init__(self, *, omits_thinking: bool) -> None:
        self.size_bytes = 0  # of the content so far
        self._omits_thinking = omits_thinking
        self._blocks: list[_Block] = []
        self._head: Json = {}
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage: Json = {}

    def add(self, event: Event) -> list[Json]:
        """The events to stream for this one."""
        if isinstance(event, Delta):
            return list(self._add_delta(event))
        if isinstance(event, Start):
            model = event.adapter or event.model
            self._head = {"id": event.id, "type": "message", "role": "assistant", "model": model}
            # What came from the cache is known only at the end, which corrects these counts.
            self._usage = _usage(Usage(len(event.prompt_ids), 0, 0))
            return [{"type": "message_start", "message": self.whole()}, PING]
        self._usage = _usage(event.usage)
        return [
            *self._close_block(),
            {"type": "message_delta", "delta": self._stop, "usage": self._usage},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        content = [self._whole_block(block) for block in self._blocks]
        return self._head | {"content": content, **self._stop, "usage": self._usage}

    def _add_delta(self, delta: Delta) -> Iterator[Json]:
        calls = list(delta.tool_calls)
        open_call = self._blocks[-1].call if self._blocks else None
        if calls and open_call and calls[0].index == open_call.index:
            yield from self._extend(calls.pop(0).arguments)  # before any text that follows it
        texts: dict[Kind, str] = {"thinking": delta.reasoning, "text": delta.text}
        for kind, text in texts.items():
            if text:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._open_block(_Block(kind))
                yield from self._extend(text)
        for call in calls:
            yield from self._open_block(_Block("tool_use", call))
            yield from self._extend(call.arguments)
        if delta.finish_reason == "stop" and delta.stop_string is not None:
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
        elif delta.finish_reason:
            self._stop = {"stop_reason": _STOP_REASONS[delta.finish_reason], "stop_sequence": None}

    def _open_block(self, block: _Block) -> Iterator[Json]:
        yield from self._close_block()
        self._blocks.append(block)
        yield self._block_event("start", content_block=block.content(""))

    def _extend(self, text: str) -> Iterator[Json]:
        block = self._blocks[-1]
        block.pieces.append(text)
        self.size_bytes += len(text)
        if not (block.kind == "thinking" and self._omits_thinking):
            kind, name = _DELTAS[block.kind]
            yield self._block_event("delta", delta={"type": kind, name: text})

    def _close_block(self) -> Iterator[Json]:
        if not self._blocks:
            return
        if (block := self._blocks[-1]).kind == "thinking":
            signed = {"type": "signature_delta", "signature": self._whole_block(block)["signature"]}
            yield self._block_event("delta", delta=signed)
        yield self._block_event("stop")

    def _block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _whole_block(self, block: _Block) -> Json:
        text = "".join(block.pieces)
        if block.kind != "thinking":
            return block.content(text)
        visible, omitted = ("", text) if self._omits_thinking else (text, "")
        return block.content(visible) | {"signature": signature(omitted)}


def _input(arguments: str) -> Any:
    """Of a call that was cut off, the whole values, which is what the SDK makes of its stream."""
    with contextlib.suppress(ValueError):
        parsed = from_json(arguments or "{}", allow_partial=True)
        dump(parsed)  # 1e999 is read as infinity, which cannot be written
        return parsed
    return {"arguments": arguments}


def _usage(counts: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out what was read from the cache."""
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.completion_tokens,
        "output_tokens_details": {"thinking_tokens": counts.reasoning_tokens},
    }
