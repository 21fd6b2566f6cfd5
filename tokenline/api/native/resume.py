"""Streams that outlive their connection.

A task keeps a stream's latest lines, up to a size; line number and `seq` are the same. When a
stream has had no reader for the grace time, its work is cancelled and its lines are dropped.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from tokenline.errors import BadRequestError, GoneError, TokenlineError
from tokenline.events import EVENTS_PER_TURN
from tokenline.settings import Settings


class _Stream:
    def __init__(
        self,
        first: str,
        rest: AsyncGenerator[str, None],
        settings: Settings,
        forget: Callable[[], object],
    ) -> None:
        self._settings = settings
        self._forget = forget
        self._lines = {0: first.encode()}
        self._oldest = 0
        self._next = 1
        self._size_bytes = len(self._lines[0])
        self._error: TokenlineError | None = None
        self._readers: set[asyncio.Event] = set()
        self._expiry: asyncio.TimerHandle | None = None
        self._keeping = asyncio.create_task(self._keep(rest))
        self._keeping.add_done_callback(lambda _: self._wake())

    async def read(self, after: int) -> AsyncGenerator[str, None]:
        if after >= self._next + bool(self._error):
            raise BadRequestError(
                f"after is {after}, but the stream is at {self._next - 1}", param="after"
            )
        seq = after + 1
        self._check_kept(seq)
        changed = asyncio.Event()
        self._readers.add(changed)
        if self._expiry:
            self._expiry.cancel()
        try:
            yield ""  # from here on, an error is an event
            while seq < self._next or not self._keeping.done():
                if seq == self._next:
                    changed.clear()
                    await changed.wait()
                    continue
                self._check_kept(seq)
                yield self._lines[seq].decode()
                seq += 1
                if seq % EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
            if self._error and seq == self._next:
                raise self._error.with_traceback(None)
        finally:
            self._readers.remove(changed)
            if not self._readers:
                loop = asyncio.get_running_loop()
                self._expiry = loop.call_later(self._settings.resume_seconds, self._expire)

    async def _keep(self, lines: AsyncGenerator[str, None]) -> None:
        try:
            async with aclosing(lines):
                async for line in lines:
                    self._append(line.encode())
        except TokenlineError as error:
            self._error = error

    def _append(self, line: bytes) -> None:
        self._lines[self._next] = line
        self._size_bytes += len(line)
        while self._size_bytes > self._settings.resume_buffer_bytes and self._oldest < self._next:
            self._size_bytes -= len(self._lines.pop(self._oldest))
            self._oldest += 1
        self._next += 1
        self._wake()

    def _wake(self) -> None:
        for changed in self._readers:
            changed.set()

    def _check_kept(self, seq: int) -> None:
        if seq < self._oldest:
            raise GoneError(
                f"event {seq} is gone; the oldest one kept is {self._oldest} "
                "(TOKENLINE_RESUME_BUFFER_BYTES)"
            )

    def _expire(self) -> None:
        self._keeping.cancel()
        self._forget()


class ResumableStreams:
    """The streams that a client may come back to, by id."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._streams

    async def open(
        self, lines: AsyncGenerator[str, None], settings: Settings
    ) -> AsyncGenerator[str, None]:
        """Keep `lines`, whose first is the start event, and read them from the beginning."""
        first = await anext(lines)
        stream_id = json.loads(first)["id"]
        stream = _Stream(first, lines, settings, lambda: self._streams.pop(stream_id))
        self._streams[stream_id] = stream
        async with aclosing(stream.read(-1)) as kept:
            async for line in kept:
                yield line

    def resume(self, stream_id: str, after: int) -> AsyncGenerator[str, None]:
        if stream_id not in self._streams:
            raise GoneError("no such resumable stream is kept (TOKENLINE_RESUME_SECONDS)")
        return self._streams[stream_id].read(after)
