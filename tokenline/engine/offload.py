"""Runs work that grows with a request off the event loop, on threads chosen by its size.

Work never waits behind work of a larger class. A size is the bytes that the work reads or writes.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

TINY_BYTES = 4 << 10
SMALL_BYTES = 16 << 10
MEDIUM_BYTES = 256 << 10
LOGPROB_BYTES = 64  # what one logprob counts as: roughly its size in JSON
_SWITCH_SECONDS = 0.0002

T = TypeVar("T")

_small = ThreadPoolExecutor(4, "small-work")
# More threads would not be faster under the GIL, and would take it from the loop more often.
_medium = ThreadPoolExecutor(1, "medium-work")
_large = ThreadPoolExecutor(1, "large-work")


async def offload(size_bytes: int, work: Callable[[], T]) -> T:
    """Run `work` on a thread. If the caller is cancelled before its turn, it never runs."""
    loop = asyncio.get_running_loop()
    if size_bytes <= SMALL_BYTES:
        return await loop.run_in_executor(_small, work)
    if size_bytes <= MEDIUM_BYTES:
        return await loop.run_in_executor(_medium, _gil.share, work)
    return await loop.run_in_executor(_large, _gil.share_and_rest, work)


async def offload_unless_tiny(size_bytes: int, work: Callable[[], T]) -> T:
    """Like `offload`, but run tiny work in place. `size_bytes` must not be an underestimate."""
    return work() if size_bytes <= TINY_BYTES else await offload(size_bytes, work)


class _GilSharing:
    """Keeps long work from starving the event loop and the model's thread of the GIL."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_running = 0
        self._usual_seconds = sys.getswitchinterval()
        self._rest_until = 0.0

    def share(self, work: Callable[[], T]) -> T:
        with self._switching_often():
            return work()

    def share_and_rest(self, work: Callable[[], T]) -> T:
        """Run `work` after a pause as long as the last one took, since a C call keeps the GIL."""
        time.sleep(max(0, self._rest_until - time.monotonic()))
        began = time.thread_time()
        try:
            return self.share(work)
        finally:
            self._rest_until = time.monotonic() + min(time.thread_time() - began, 0.5)

    @contextmanager
    def _switching_often(self) -> Iterator[None]:
        """Shorten Python's switch interval while any long work runs.

        A model step gives up the GIL at each tensor operation, and would wait 5 ms each time.
        """
        with self._lock:
            if not self._num_running:
                self._usual_seconds = sys.getswitchinterval()
                sys.setswitchinterval(_SWITCH_SECONDS)
            self._num_running += 1
        try:
            yield
        finally:
            with self._lock:
                self._num_running -= 1
                if not self._num_running:
                    sys.setswitchinterval(self._usual_seconds)


_gil = _GilSharing()
