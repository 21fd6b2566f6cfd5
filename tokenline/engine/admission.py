"""The queue in front of the runner, counted in sequences: a request holds one per choice."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenline.errors import BadRequestError, OverloadedError


class Admission:
    """Lets `max_running` sequences into the runner, and has `max_waiting` more wait."""

    def __init__(self, max_running: int, max_waiting: int, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._capacity = max_running + max_waiting
        self._slots = asyncio.Semaphore(max_running)
        self._admitted = 0
        self.waiting = 0

    @asynccontextmanager
    async def admit(self, count: int) -> AsyncIterator[asyncio.Timeout]:
        """Hold places for a request's choices, or refuse it at once. Gives its wait's deadline."""
        if count > self._capacity:
            raise BadRequestError(
                f"n is {count}, but {self._capacity} sequences can run or wait at once", param="n"
            )
        if self._admitted + count > self._capacity:
            raise OverloadedError(
                f"the queue is full: {self._admitted} of at most {self._capacity} sequences are "
                "running or waiting"
            )
        self._admitted += count
        try:
            async with asyncio.timeout(self._max_seconds) as deadline:
                yield deadline
        except TimeoutError:
            if not deadline.expired():
                raise
            raise OverloadedError(
                f"the request waited {self._max_seconds:g} s for its turn "
                "(TOKENLINE_MAX_QUEUE_SECONDS)",
                code="queue_timeout",
            ) from None
        finally:
            self._admitted -= count

    @asynccontextmanager
    async def turn(self, deadline: asyncio.Timeout) -> AsyncIterator[None]:
        """Wait, first come first served, for a place in the runner. That lifts the deadline."""
        with self.counted_as_waiting():
            await self._slots.acquire()
        try:
            if not deadline.expired():
                deadline.reschedule(None)
            yield
        finally:
            self._slots.release()

    @contextmanager
    def counted_as_waiting(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1
