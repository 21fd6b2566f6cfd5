"""Shares out the sandbox's time, so that cheap grammars do not wait for costly ones."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Lane:
    """Lets one grammar be built at a time, for at most `cpu_seconds`.

    It alternates between the smallest and the newest. So an ordinary schema waits behind neither
    a burst of large ones, nor a burst of small ones that came before it.
    """

    def __init__(self, cpu_seconds: float, niceness: int) -> None:
        self.cpu_seconds = cpu_seconds
        self.niceness = niceness
        self._is_taken = False
        self._waiting: dict[asyncio.Future[None], int] = {}  # sizes, oldest first
        self._is_newest_next = itertools.cycle([False, True])

    @asynccontextmanager
    async def turn(self, size_bytes: int) -> AsyncIterator[None]:
        if self._is_taken:
            called = asyncio.get_running_loop().create_future()
            self._waiting[called] = size_bytes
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
        waiting = self._waiting = {f: size for f, size in self._waiting.items() if not f.done()}
        if not waiting:
            self._is_taken = False
        elif next(self._is_newest_next):
            next(reversed(waiting)).set_result(None)
        else:
            min(waiting, key=waiting.__getitem__).set_result(None)
