"""The native stream: each event is one line of JSON."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query, Response
from fastapi import Request as HttpRequest
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.chat_fields import ChatFields, Messages
from tokenline.api.fields import PromptField, SamplingFields, expecting
from tokenline.api.replies import CurrentEngine, StreamedReply, dump, finite
from tokenline.api.resume import ResumableStreams
from tokenline.errors import GoneError, TokenlineError
from tokenline.events import Completion, Delta, Event, Start, TokenLogprob
from tokenline.request import Request

NDJSON = "application/x-ndjson"
PING = '{"type":"ping"}\n'
_LINES: dict[int | str, dict[str, Any]] = {200: {"content": {NDJSON: {}}}}

router = APIRouter(tags=["native"])


class StreamBody(SamplingFields, ChatFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )

    prompt: PromptField | None = None
    messages: Messages | None = None
    adapter: Annotated[
        str | dict[str, float] | None, expecting("a name, or an object from names to weights")
    ] = None
    logprobs: int | None = Field(None, ge=0, description="How many alternatives for each token.")
    resumable: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("exactly one of prompt and messages is needed")
        for name in ("tools", "chat_template_kwargs"):
            if self.messages is None and getattr(self, name):
                raise ValueError(f"{name} goes with messages, not with a prompt")
        return self

    def to_request(self) -> Request:
        return self.build_request(
            prompt=self.prompt,
            adapter=self.adapter,
            logprobs=self.logprobs,
            **self.chat_fields(self.messages),
        )


@router.post("/v1/stream", response_class=Response, responses=_LINES)
async def stream(body: StreamBody, engine: CurrentEngine, http: HttpRequest) -> Response:
    """Generate, and send each step as one line of JSON."""
    events = engine.stream(body.to_request())
    if not body.resumable:
        return _reply(wire_events(events))
    streams: ResumableStreams = http.app.state.streams
    return _reply(streams.open(wire_events(events), engine.settings))


@router.get("/v1/stream/{stream_id}", response_class=Response, responses=_LINES)
async def resume(
    stream_id: str, http: HttpRequest, after: Annotated[int, Query(ge=-1)] = -1
) -> Response:
    """Send the events of a resumable stream whose `seq` is over `after`."""
    streams: ResumableStreams = http.app.state.streams
    return _reply(streams.resume(stream_id, after), first_seq=after + 1)


@router.delete("/v1/stream/{stream_id}", status_code=204)
async def cancel(stream_id: str, engine: CurrentEngine, http: HttpRequest) -> None:
    """Stop generating. Open choices end with the finish reason `cancelled`."""
    if not engine.cancel(stream_id) and stream_id not in http.app.state.streams:
        raise GoneError("no such stream is running")


def _reply(lines: AsyncGenerator[str, None], first_seq: int = 0) -> Response:
    seq = first_seq

    async def counting() -> AsyncGenerator[str, None]:
        nonlocal seq
        async with aclosing(lines):
            async for line in lines:
                seq += bool(line)
                yield line

    def on_error(error: TokenlineError) -> str:
        return dump(wire_error(error, seq)) + "\n"

    return StreamedReply(counting(), media_type=NDJSON, on_error=on_error, heartbeat=PING)


async def wire_events(events: AsyncGenerator[Event, None]) -> AsyncGenerator[str, None]:
    seq = 0
    async with aclosing(events):
        async for event in events:
            yield dump(wire_event(event, seq)) + "\n"
            seq += 1


def wire_event(event: Event, seq: int) -> dict[str, Any]:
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
        }
    return {"type": "done", "seq": seq, "usage": asdict(event.usage)}


def wire_error(error: TokenlineError, seq: int) -> dict[str, Any]:
    return {"type": "error", "seq": seq, "error": error.body()}


def wire_completion(completion: Completion) -> dict[str, Any]:
    return {
        "id": completion.start.id,
        "choices": [{"index": c.index} | _choice_fields(c) for c in completion.choices],
        "usage": asdict(completion.usage),
    }


def _choice_fields(delta: Delta) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": delta.text,
        "token_ids": list(delta.token_ids),
        "finish_reason": delta.finish_reason,
    }
    if delta.logprobs is not None:
        fields["logprobs"] = [
            _logprob(entry) | {"top": [_logprob(other) for other in entry.top]}
            for entry in delta.logprobs
        ]
    if delta.reasoning:
        fields["reasoning"] = delta.reasoning
    if delta.tool_calls:
        fields["tool_calls"] = [asdict(call) for call in delta.tool_calls]
    return fields


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    return {"token_id": entry.token_id, "text": entry.text, "logprob": finite(entry.logprob)}
