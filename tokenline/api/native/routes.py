"""Starting, resuming and cancelling a native stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi import Request as HttpRequest

from tokenline.api.native.fields import StreamBody
from tokenline.api.native.resume import ResumableStreams
from tokenline.api.native.wire import PING, wire_error, wire_events
from tokenline.api.replies import CurrentEngine, StreamedReply, dump
from tokenline.errors import GoneError, TokenlineError

NDJSON = "application/x-ndjson"
_LINES: dict[int | str, dict[str, Any]] = {200: {"content": {NDJSON: {}}}}

router = APIRouter(tags=["native"])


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
