"""Shares out the sandbox's time, so that cheap grammars do not wait for costly ones."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Tier:
    """A queue that lets one grammar be built at a time, for at most `cpu_seconds`.

    It takes the smallest and the newest by turns. So an ordinary schema waits behind neither a
    burst of large ones, nor a burst of small ones that came before it.
    """

    def __init__(self, cpu_seconds: float, niceness: int) -> None:
        self.cpu_seconds = cpu_seconds
        self.niceness = niceness
        self._is_taken = False
        self._waiting: dict[asyncio.Future[None], int] = {}  # sizes, oldest first
        self._is_newest_next = itertools.cycle([False, True])

    @asynccontextmanager
    async def slot(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait until this grammar may be built, and hold the tier meanwhile."""
        if self._is_taken:
            waiter = asyncio.get_running_loop().create_future()
            self._waiting[waiter] = size_bytes
            try:
                await waiter
            except asyncio.CancelledError:
                if not waiter.cancelled():  # it had just been woken, so pass the slot on
                    self._wake_next()
                raise
        self._is_taken = True
        try:
            yield
        finally:
            self._wake_next()

    def _wake_next(self) -> None:
        waiting = self._waiting = {
            waiter: size for waiter, size in self._waiting.items() if not waiter.done()
        }
        if not waiting:
            self._is_taken = False
        elif next(self._is_newest_next):
            next(reversed(waiting)).set_result(None)
        else:
            min(waiting, key=waiting.__getitem__).set_result(None)
