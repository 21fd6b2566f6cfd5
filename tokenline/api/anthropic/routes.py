"""`POST /v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response

from tokenline.api.anthropic.errors import error_body
from tokenline.api.anthropic.fields import MessageBody, TokenCountBody
from tokenline.api.anthropic.reply import PING, MessageWriter
from tokenline.api.dialect import SSE, SSE_OR_JSON, adapter_named, model_codec, model_events
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.replies import Json, dump, json_reply
from tokenline.api.streaming import Chunks, Framing, StreamedReply
from tokenline.api.tokenize import prompt_ids
from tokenline.events import Event
from tokenline.request import Request

router = APIRouter(tags=["Anthropic"], route_class=ParsedRoute)


@router.post("/v1/messages", responses=SSE_OR_JSON)
async def create_message(body: MessageBody, exchange: CurrentExchange) -> Response:
    """Write the assistant's next message, or continue its last one."""
    request = await _request(body, exchange)
    events = model_events(exchange, request, is_whole=not body.stream)
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    writer = MessageWriter(omits_thinking=omits_thinking)
    if body.stream:
        framing = Framing(SSE, _sse(PING), lambda error, _: _sse(error_body(error)))
        return StreamedReply(_chunks(events, writer), framing)
    async with aclosing(events):
        async for event in events:
            writer.add(event)
    return await json_reply(writer.size_bytes, writer.whole)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: TokenCountBody, exchange: CurrentExchange) -> dict[str, int]:
    """The size of the prompt that the same body would give. It may be longer than the context."""
    request = await _request(body, exchange)
    codec = await model_codec(exchange, body.model)
    return {"input_tokens": len(await prompt_ids(exchange, codec, request))}


async def _request(body: TokenCountBody, exchange: Exchange) -> Request:
    engine = exchange.engine
    adapter = adapter_named(body.model, engine)
    request = await exchange.run(lambda: body.to_request(adapter, engine.settings))
    exchange.ignore(*body.ignored_tools())
    # Each result has become a message, and some templates compare each with all the others.
    exchange.size_bytes = max(exchange.size_bytes, len(request.messages or ()) ** 2)
    return request


async def _chunks(events: AsyncGenerator[Event, None], writer: MessageWriter) -> Chunks:
    async with aclosing(events):
        async for event in events:
            yield "".join(map(_sse, writer.add(event)))


def _sse(event: Json) -> str:
    return f"event: {event['type']}\ndata: {dump(event)}\n\n"
