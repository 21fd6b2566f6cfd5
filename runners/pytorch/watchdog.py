"""Tells a hung model thread from a busy one.

A step is hung if it has not returned while, for `QUIET_SECONDS`, the process (its event loop
aside) used next to no CPU. A deadlock that spins, as a wait for a GPU does, looks busy: so any
step is hung after `LONGEST_STEP_SECONDS`. The verdict is lifted if the step returns after all.
"""

import time
from collections.abc import Callable

QUIET_SECONDS = 60.0
BUSY_CPU_SECONDS = 1.0  # per `QUIET_SECONDS`
LONGEST_STEP_SECONDS = 900.0


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


class Watchdog:
    """The model thread calls `begin` and `end`. The event loop asks `is_hung` every second."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = _cpu_of_other_threads,
    ) -> None:
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._began: float | None = None
        self._window = (-1.0, 0.0)  # the time and the CPU time since which it has been watched

    def begin(self) -> None:
        self._began = self._clock()

    def end(self) -> None:
        self._began = None

    def is_hung(self) -> bool:
        began = self._began
        if began is None:
            return False
        now, cpu = self._clock(), self._cpu_clock()
        since, cpu_then = self._window
        if since < began or cpu - cpu_then >= BUSY_CPU_SECONDS:
            self._window = (since := now, cpu)
        return now - since >= QUIET_SECONDS or now - began >= LONGEST_STEP_SECONDS
