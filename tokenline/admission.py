"""The queue in front of the runner, counted in sequences: a request holds one per choice."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenline.errors import BadRequestError, OverloadedError


class Admission:
    def __init__(self, max_running: int, max_waiting: int) -> None:
        self._capacity = max_running + max_waiting
        self._slots = asyncio.Semaphore(max_running)
        self._admitted = 0
        self.waiting = 0

    @contextmanager
    def admit(self, count: int) -> Iterator[None]:
        """Hold places for a request's choices, or refuse it at once."""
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
            yield
        finally:
            self._admitted -= count

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait, first come first served, for a place in the runner."""
        self.waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self.waiting -= 1
        try:
            yield
        finally:
            self._slots.release()
