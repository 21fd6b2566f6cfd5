"""Turns the engine's events into a response and the events of its stream. It does no I/O."""

import time
from collections.abc import Collection, Sequence
from itertools import count

from tokenline.api.replies import Json, json_size
from tokenline.api.responses import ids
from tokenline.api.responses.output_items import (
    CustomCall,
    FunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
)
from tokenline.api.responses.tools import Toolbox
from tokenline.errors import TokenlineError
from tokenline.events import Delta, Event, Start, TokenLogprob, ToolCallDelta, Usage

_STATUSES = {"length": "incomplete", "cancelled": "cancelled"}  # by finish reason


class ResponseWriter:
    """Builds one response, and the events of its stream, from the engine's events.

    Items follow each other in the order in which the model wrote them.
    `echoed_fields` are the fields that a response repeats from its request.
    """

    def __init__(
        self,
        response_id: str,
        echoed_fields: Json,
        toolbox: Toolbox,
        *,
        num_input_items: int,
        special_ids: Collection[int],
    ) -> None:
        self.id = response_id
        self.echoed_fields = echoed_fields
        self.items: list[OutputItem] = []
        self.size_bytes = 0  # roughly, of the output as JSON
        self.error: TokenlineError | None = None
        self._toolbox = toolbox
        self._num_input_items = num_input_items
        self._special_ids = special_ids
        self._sequence_numbers = count()
        self._open_item: OutputItem | None = None
        self._pending_logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back
        self._final_status = "completed"
        self._state: Json = {
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    @property
    def has_ended(self) -> bool:
        return bool(self._state["status"] != "in_progress")

    def response(self) -> Json:
        """As it stands. It holds iterators, so it can be written out only once."""
        output = [item.as_json() for item in self.items]
        return {"id": self.id, "object": "response", **self._state, "output": output} | (
            self.echoed_fields
        )

    def feed(self, event: Event) -> list[Json]:
        if isinstance(event, Delta):
            return self._numbered(self._write(event))
        if isinstance(event, Start):
            self._state["model"] = event.adapter or event.model
            return self._numbered([self._lifecycle("created"), self._lifecycle("in_progress")])
        status = self._final_status
        self._state |= {"status": status, "usage": _usage(event.usage)}
        if status == "completed":
            self._state["completed_at"] = int(time.time())
        elif status == "incomplete":
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        # The API has no event for a cancelled response.
        return self._numbered([self._lifecycle("incomplete" if status == "cancelled" else status)])

    def fail(self, error: TokenlineError) -> list[Json]:
        if self._open_item:
            self._open_item.close("incomplete")  # with no events, lest a client run half a call
        self.error = error
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"  # from a fixed list
        self._state |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # OpenAI's types have the fields at the top, but its SDK raises only if they are nested.
        error_event = error.body() | {"type": "error", "error": error.body()}
        return self._numbered([error_event, self._lifecycle("failed")])

    def _write(self, delta: Delta) -> list[Json]:
        self.size_bytes += json_size([delta])
        self._pending_logprobs += [
            e for e in delta.logprobs or () if e.token_id not in self._special_ids
        ]
        events, calls = [], list(delta.tool_calls)
        if calls and self._continues_open_call(calls[0]):
            events += self._write_call(calls.pop(0))
        if delta.reasoning:
            if not isinstance(item := self._open_item, OutputReasoning):
                item = OutputReasoning(*self._next_id_and_index(OutputReasoning))
                events += self._open(item)
            events += item.write(delta.reasoning)
        if delta.text:
            logprobs: Sequence[TokenLogprob] = self._pending_logprobs
            if not isinstance(item := self._open_item, OutputMessage):
                item = OutputMessage(*self._next_id_and_index(OutputMessage))
                logprobs = _last_covering(logprobs, delta.text) if self.items else logprobs
                events += self._open(item)
            events += item.write(delta.text, logprobs)
        for call in calls:
            events += self._write_call(call)
        if events:
            self._pending_logprobs = []
        if delta.finish_reason:
            events += self._finish(delta.finish_reason)
        return events

    def _continues_open_call(self, call: ToolCallDelta) -> bool:
        return isinstance(self._open_item, FunctionCall) and self._open_item.call_id == call.id

    def _write_call(self, call: ToolCallDelta) -> list[Json]:
        events = []
        if not self._continues_open_call(call):
            callee = self._toolbox.callee(call.name)
            kind = CustomCall if callee.is_custom else FunctionCall
            events = self._open(kind(*self._next_id_and_index(kind), call.id, callee))
        return events + self.items[-1].write(call.arguments)

    def _finish(self, reason: str) -> list[Json]:
        self._final_status = _STATUSES.get(reason, "completed")
        # Agents take a response with no items for a fault, so an empty answer is a message too.
        events = (
            [] if self.items else self._open(OutputMessage(*self._next_id_and_index(OutputMessage)))
        )
        return events + self._close("incomplete" if reason in _STATUSES else "completed")

    def _next_id_and_index(self, kind: type[OutputItem]) -> tuple[str, int]:
        index = len(self.items)
        return ids.item_id(self.id, kind.type, self._num_input_items + index), index

    def _open(self, item: OutputItem) -> list[Json]:
        events = self._close("completed")
        self.items.append(item)
        self._open_item = item
        return events + item.open()

    def _close(self, status: str) -> list[Json]:
        item, self._open_item = self._open_item, None
        return item.close(status) if item else []

    def _lifecycle(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self.response()}

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
        return events


def _last_covering(entries: Sequence[TokenLogprob], text: str) -> Sequence[TokenLogprob]:
    """The tokens that spell `text`, without the markup that closed the item before it."""
    first, num_bytes = len(entries), len(text.encode())
    while first and num_bytes > 0:
        first -= 1
        num_bytes -= len(entries[first].piece)
    return entries[first:]


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # Filling the prefix cache is no extra work, so it is not counted.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
