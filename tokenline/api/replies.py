"""What routes share: the engine, JSON that any line reader can split, and streamed replies."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from starlette.types import Receive, Scope, Send

from tokenline.api.errors import counted
from tokenline.engine import Engine
from tokenline.errors import TokenlineError

HEARTBEAT_SECONDS = 10.0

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


class StreamedReply(Response):
    """Sends each chunk as it is made, and always closes `chunks`.

    An error before the first chunk, which may be empty, still gets its status code. A later one
    is rendered by `on_error` as the last chunk.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[str, None],
        *,
        media_type: str,
        on_error: Callable[[TokenlineError], str],
        heartbeat: str | None = None,
    ) -> None:
        self.status_code = 200
        self.media_type = media_type
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._chunks = chunks
        self._on_error = on_error
        self._heartbeat = heartbeat
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            first = await anext(self._chunks, "")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            beating = asyncio.create_task(self._beat(send))
            try:
                await self._write(send, first)
                async for chunk in self._chunks:
                    await self._write(send, chunk)
                last = ""
            except TokenlineError as error:
                last = self._on_error(counted(scope, error))
            finally:
                beating.cancel()
            await send({"type": "http.response.body", "body": last.encode()})

    async def _write(self, send: Send, chunk: str) -> None:
        if chunk:
            self._last_write = time.monotonic()
            await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})

    async def _beat(self, send: Send) -> None:
        while self._heartbeat:
            if (wait := self._last_write + HEARTBEAT_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._write(send, self._heartbeat)
