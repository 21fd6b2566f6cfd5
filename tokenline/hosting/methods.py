"""The two `@bentoml.api` methods, for BentoML's clients and BentoCloud."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import bentoml
from pydantic import create_model

from tokenline.api.dialect import json_reply
from tokenline.api.errors import counted, error_response
from tokenline.api.guards.gate import BODY
from tokenline.api.native.fields import StreamBody
from tokenline.api.native.wire import PING, wire_completion, wire_error, wire_event
from tokenline.api.replies import HEARTBEAT_SECONDS
from tokenline.engine import Engine
from tokenline.errors import TokenlineError, UnsupportedError
from tokenline.events import Done, Event, collect

# BentoML's clients learn the names from this. We check the values, so errors have our shape.
_UNCHECKED: dict[str, Any] = dict.fromkeys(["prompt", *StreamBody.model_fields], (Any, None))
NativeFields = create_model("NativeFields", __base__=bentoml.IODescriptor, **_UNCHECKED)


async def whole_reply(engine: Engine, ctx: bentoml.Context) -> Any:
    try:
        whole = await collect(_events(engine, ctx))
        return await json_reply(lambda: wire_completion(whole))
    except TokenlineError as error:
        ctx.response.status_code = error.status  # BentoML writes this over the response's own
        return error_response(ctx.request.scope, error)


async def reply_lines(engine: Engine, ctx: bentoml.Context) -> AsyncGenerator[str, None]:
    """ASCII only, because BentoML's clients decode each network read by itself."""
    scope = ctx.request.scope
    ctx.response.headers["X-Accel-Buffering"] = "no"
    seq = 0
    try:
        async with aclosing(_with_pauses(_events(engine, ctx))) as events:
            async for event in events:
                yield PING if event is None else _line(wire_event(event, seq))
                seq += event is not None
    except TokenlineError as error:
        yield _line(wire_error(counted(scope, error), seq))


async def _with_pauses(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event | None, None]:
    """The events, and None whenever a heartbeat is due."""
    while True:
        coming = asyncio.ensure_future(anext(events))
        try:
            while not (await asyncio.wait([coming], timeout=HEARTBEAT_SECONDS))[0]:
                yield None
            yield coming.result()
        except BaseException:
            if not coming.cancel():  # cancelling a wait for an event closes the stream
                await events.aclose()
            raise
        if isinstance(coming.result(), Done):
            return


def _events(engine: Engine, ctx: bentoml.Context) -> AsyncGenerator[Event, None]:
    body = StreamBody.parse(json.loads(ctx.request.scope[BODY]))
    if body.resumable:
        raise UnsupportedError("resumable works on /v1/stream only", param="resumable")
    return engine.stream(body.to_request())


def _line(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"
