"""Sends any dialect's chunks: heartbeats while they are quiet, and a failure as the last one."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenline.api.errors import count_error
from tokenline.errors import TokenlineError

HEARTBEAT_SECONDS = 10.0

Chunks = AsyncGenerator[str, None]
Write = Callable[[str], Awaitable[object]]


@dataclass(frozen=True)
class Framing:
    """What a dialect sends besides its chunks."""

    media_type: str
    heartbeat: str
    error: Callable[[TokenlineError, int], str]  # also given the number of chunks sent before it


async def relay(chunks: Chunks, framing: Framing, scope: Scope, write: Write) -> None:
    """Write each chunk as it is made, and always close `chunks`.

    The first chunk is written even if it is empty. An error before it is raised, so that it can
    still get its status code.
    """
    last_write: float

    async def beat() -> None:
        nonlocal last_write
        while True:
            if (wait := last_write + HEARTBEAT_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                last_write = time.monotonic()
                await write(framing.heartbeat)

    async with aclosing(chunks):
        first = await anext(chunks, "")
        await write(first)
        num_sent, last_write = int(bool(first)), time.monotonic()
        beating = asyncio.create_task(beat())
        try:
            async for chunk in chunks:
                if chunk:
                    num_sent, last_write = num_sent + 1, time.monotonic()
                    await write(chunk)
        except TokenlineError as error:
            beating.cancel()
            await write(framing.error(count_error(scope, error), num_sent))
        finally:
            beating.cancel()


class StreamedReply(Response):
    """A streamed response whose status and headers wait for its first chunk."""

    def __init__(self, chunks: Chunks, framing: Framing) -> None:
        self.status_code = 200
        self.media_type = framing.media_type
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._chunks = chunks
        self._framing = framing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def write(chunk: str) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                await send(start)
            await send({"type": "http.response.body", "body": chunk.encode(), "more_body": True})

        await relay(self._chunks, self._framing, scope, write)
        await send({"type": "http.response.body"})
