"""Starting, resuming and cancelling a native stream."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi import Request as HttpRequest

from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.native.fields import StreamBody
from tokenline.api.native.resume import ResumableStreams, no_stream
from tokenline.api.native.wire import NDJSON, framing, wire_lines
from tokenline.api.streaming import StreamedReply

_LINES: dict[int | str, dict[str, Any]] = {200: {"content": {NDJSON: {}}}}

router = APIRouter(tags=["native"], route_class=ParsedRoute)


@router.post("/v1/stream", response_class=Response, responses=_LINES)
async def stream(body: StreamBody, exchange: CurrentExchange, http: HttpRequest) -> Response:
    """Generate, and send each step as one line of JSON."""
    request = await exchange.run(body.to_request)
    lines = wire_lines(exchange.events(request, is_whole=False), prompt_ids=body.return_token_ids)
    if body.resumable:
        streams: ResumableStreams = http.app.state.streams
        lines = streams.open(lines, exchange.caller, exchange.engine.settings)
    return StreamedReply(lines, framing())


@router.get("/v1/stream/{stream_id}", response_class=Response, responses=_LINES)
async def resume(
    stream_id: str,
    exchange: CurrentExchange,
    http: HttpRequest,
    after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    """Send the events of a resumable stream whose `seq` is over `after`."""
    streams: ResumableStreams = http.app.state.streams
    kept = streams.find(stream_id, exchange.caller)
    exchange.note_adapter_digest(kept.adapter_digest)
    return StreamedReply(kept.lines.read(after), framing(first_seq=after + 1))


@router.delete("/v1/stream/{stream_id}", status_code=204)
async def cancel(stream_id: str, exchange: CurrentExchange, http: HttpRequest) -> None:
    """Stop generating. Open choices end with the finish reason `cancelled`."""
    streams: ResumableStreams = http.app.state.streams
    caller = exchange.caller
    if not exchange.engine.cancel(stream_id, caller) and not streams.has(stream_id, caller):
        raise no_stream("no such stream is running", caller)
