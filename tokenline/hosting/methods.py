"""The two `@bentoml.api` methods, for BentoML's clients and BentoCloud."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import bentoml
from pydantic import create_model

from tokenline.api.errors import error_response
from tokenline.api.exchange import EXCHANGE, Exchange
from tokenline.api.native.fields import StreamBody
from tokenline.api.native.wire import framing, wire_completion, wire_lines
from tokenline.api.replies import json_reply, json_size
from tokenline.api.streaming import Chunks, relay
from tokenline.errors import TokenlineError, UnsupportedError
from tokenline.events import Event, collect

logger = logging.getLogger("tokenline")

# BentoML's clients learn the field names from this model. It takes any value, because our own
# validation gives errors in the same shape as on the other routes.
_UNCHECKED: dict[str, Any] = dict.fromkeys(["prompt", *StreamBody.model_fields], (Any, None))
NativeFields = create_model("NativeFields", __base__=bentoml.IODescriptor, **_UNCHECKED)


async def whole_reply(ctx: bentoml.Context) -> Any:
    """The response of `/bento/generate`: a whole reply, or an error with its own status."""
    try:
        body, events = await _start(ctx, is_whole=True)
        whole = await collect(events)
        return await json_reply(
            json_size(whole.choices),
            lambda: wire_completion(whole, prompt_ids=body.return_token_ids),
        )
    except TokenlineError as error:
        ctx.response.status_code = error.status  # BentoML writes this over the response's own
        return error_response(ctx.request.scope, error)


async def reply_lines(ctx: bentoml.Context) -> Chunks:
    """The lines of `/v1/stream`, for BentoML to send. It answers 200 whatever happens."""
    ctx.response.headers["X-Accel-Buffering"] = "no"
    lines: asyncio.Queue[str | None] = asyncio.Queue(1)

    async def chunks() -> Chunks:
        yield ""  # from here on there are pings, and an error is an event
        body, events = await _start(ctx, is_whole=False)
        async with aclosing(wire_lines(events, prompt_ids=body.return_token_ids)) as made:
            async for line in made:
                yield line

    async def produce() -> None:
        try:
            await relay(chunks(), framing(), ctx.request.scope, lines.put)
        except Exception:
            logger.exception("A stream was cut.")
        await lines.put(None)

    producing = asyncio.create_task(produce())
    try:
        while (line := await lines.get()) is not None:
            if line:
                yield _escape_to_ascii(line)
    finally:
        producing.cancel()


async def _start(
    ctx: bentoml.Context, *, is_whole: bool
) -> tuple[StreamBody, AsyncGenerator[Event, None]]:
    exchange: Exchange = ctx.request.scope[EXCHANGE]
    body = await exchange.validate(StreamBody)
    if body.resumable:
        raise UnsupportedError("resumable works on /v1/stream only", param="resumable")
    return body, exchange.events(await exchange.run(body.to_request), is_whole=is_whole)


def _escape_to_ascii(line: str) -> str:
    """Escape a JSON line to ASCII.

    BentoML's clients decode each network read by itself, and would fail on a split character.
    """
    return re.sub(r"[^\x00-\x7f]+", lambda match: json.dumps(match[0])[1:-1], line)
