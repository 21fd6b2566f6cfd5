"""A stream that outlives its connection, so that any number of readers can join it at any place."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing

from tokenline.api.streaming import Chunks
from tokenline.errors import BadRequestError, GoneError, TokenlineError
from tokenline.events import EVENTS_PER_TURN


class ReplayableStream:
    """Buffers a stream, so that readers can join it late or come back to it.

    It drains `rest` in a task of its own, and keeps the latest `max_bytes` of the chunks.
    A chunk is one event, and its number is its place in the stream, counted from 0.
    `on_readers` is told the number of readers whenever one comes or goes.
    """

    def __init__(
        self,
        first: str,
        rest: Chunks,
        *,
        max_bytes: float = math.inf,
        on_readers: Callable[[int], object] = lambda count: None,
    ) -> None:
        self._max_bytes = max_bytes
        self._on_readers = on_readers
        self._chunks: dict[int, bytes] = {}
        self._oldest = self.num_chunks = self.size_bytes = 0
        self._error: TokenlineError | None = None
        self._readers: set[asyncio.Event] = set()
        self._append(first.encode())
        self._keeping = asyncio.create_task(self._keep(rest))
        self._keeping.add_done_callback(lambda _: self._wake())

    async def read(self, after: int = -1, param: str = "after") -> Chunks:
        """The chunks whose number is over `after`, which the client gave as `param`."""
        if after >= self.num_chunks + bool(self._error):
            message = f"{param} is {after}, but the stream is at {self.num_chunks - 1}"
            raise BadRequestError(message, param=param)
        number = after + 1
        self._check_kept(number)
        changed = asyncio.Event()
        self._readers.add(changed)
        self._on_readers(len(self._readers))
        try:
            yield ""  # from here on, an error is an event
            while number < self.num_chunks or not self._keeping.done():
                if number == self.num_chunks:
                    changed.clear()
                    await changed.wait()
                    continue
                self._check_kept(number)
                yield self._chunks[number].decode()
                number += 1
                if number % EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
            if self._error and number == self.num_chunks:
                raise self._error.with_traceback(None)
        finally:
            self._readers.remove(changed)
            self._on_readers(len(self._readers))

    def close(self) -> None:
        """Stop draining, which cancels the work behind the stream."""
        self._keeping.cancel()

    async def _keep(self, chunks: Chunks) -> None:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    self._append(chunk.encode())
        except TokenlineError as error:
            self._error = error

    def _append(self, chunk: bytes) -> None:
        self._chunks[self.num_chunks] = chunk
        self.size_bytes += len(chunk)
        while self.size_bytes > self._max_bytes and self._oldest < self.num_chunks:
            self.size_bytes -= len(self._chunks.pop(self._oldest))
            self._oldest += 1
        self.num_chunks += 1
        self._wake()

    def _wake(self) -> None:
        for changed in self._readers:
            changed.set()

    def _check_kept(self, number: int) -> None:
        if number < self._oldest:
            raise GoneError(
                f"event {number} is gone; the oldest one kept is {self._oldest} "
                "(TOKENLINE_RESUME_BUFFER_BYTES)"
            )
