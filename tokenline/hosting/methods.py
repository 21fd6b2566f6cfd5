"""The two `@bentoml.api` methods, for BentoML's clients and BentoCloud."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import bentoml
from pydantic import create_model

from tokenline.api.errors import counted, error_response
from tokenline.api.guards import BODY
from tokenline.api.native import StreamBody, wire_completion, wire_error, wire_event
from tokenline.engine import Engine
from tokenline.errors import TokenlineError, UnsupportedError
from tokenline.events import Event, collect

# BentoML's clients learn the names from this. We check the values, so errors have our shape.
_UNCHECKED: dict[str, Any] = dict.fromkeys(["prompt", *StreamBody.model_fields], (Any, None))
NativeFields = create_model("NativeFields", __base__=bentoml.IODescriptor, **_UNCHECKED)


async def whole_reply(engine: Engine, ctx: bentoml.Context) -> Any:
    try:
        return wire_completion(await collect(_events(engine, ctx)))
    except TokenlineError as error:
        ctx.response.status_code = error.status  # BentoML writes this over the response's own
        return error_response(ctx.request.scope, error)


async def reply_lines(engine: Engine, ctx: bentoml.Context) -> AsyncGenerator[str, None]:
    """ASCII only, because BentoML's clients decode each network read by itself."""
    scope = ctx.request.scope
    seq = 0
    try:
        async with aclosing(_events(engine, ctx)) as events:
            async for event in events:
                yield _line(wire_event(event, seq))
                seq += 1
    except TokenlineError as error:
        yield _line(wire_error(counted(scope, error), seq))


def _events(engine: Engine, ctx: bentoml.Context) -> AsyncGenerator[Event, None]:
    body = StreamBody.parse(json.loads(ctx.request.scope[BODY]))
    if body.resumable:
        raise UnsupportedError("resumable works on /v1/stream only", param="resumable")
    return engine.stream(body.to_request())


def _line(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"
