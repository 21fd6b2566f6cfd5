"""Shares out the sandbox's time, so that cheap grammars do not wait for costly ones."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Lane:
    """Lets one grammar be built at a time, for at most `cpu_seconds`, the smallest first."""

    def __init__(self, cpu_seconds: float, niceness: int) -> None:
        self.cpu_seconds = cpu_seconds
        self.niceness = niceness
        self._is_taken = False
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def turn(self, size_bytes: int) -> AsyncIterator[None]:
        if self._is_taken:
            called = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (size_bytes, next(self._arrivals), called))
            try:
                await called
            except asyncio.CancelledError:
                if not called.cancelled():  # its turn had just come
                    self._call_next()
                raise
        self._is_taken = True
        try:
            yield
        finally:
            self._call_next()

    def _call_next(self) -> None:
        while self._waiting:
            if not (called := heapq.heappop(self._waiting)[2]).cancelled():
                called.set_result(None)
                return
        self._is_taken = False
