"""What routes share: the engine, and JSON that any line reader can split."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from tokenline.engine import Engine

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


CurrentEngine = Annotated[Engine, Depends(_engine)]


def dump(value: Any) -> str:
    """Compact JSON, with the characters escaped that `str.splitlines` takes for line ends."""
    text = _encode(value)
    if text.isascii():
        return text
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def finite(logprob: float) -> float:
    """JSON has no -inf; OpenAI's API writes -9999 for a token that cannot occur."""
    return logprob if logprob > -9999.0 else -9999.0


async def json_reply(render: Callable[[], Any]) -> Response:
    """Rendered off the event loop, as a reply with logprobs can run to megabytes."""
    body = await run_in_threadpool(lambda: dump(render()))
    return Response(body, media_type="application/json")
