"""Keeps an engine running: vLLM does not restart one that has died."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from tokenline.contract import RunnerStatus
from tokenline.errors import UnavailableError, first_line

from .engine import VllmEngine

logger = logging.getLogger("tokenline")

RESTART_DELAYS = (1.0, 2.0, 4.0, 8.0, 16.0)  # seconds; when they run out, liveness fails
STEADY_SECONDS = 600.0  # an engine that lasted this long earns them all back


class Supervisor:
    """Holds the current engine, and launches another when that one dies or hangs."""

    def __init__(self, launch: Callable[[], Awaitable[VllmEngine]]) -> None:
        self._launch = launch
        self._engine: VllmEngine | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def engine(self) -> VllmEngine:
        if self._engine and self._engine.is_up:
            return self._engine
        raise UnavailableError("The model's engine is not running.")

    def status(self) -> RunnerStatus:
        if self._engine and self._engine.is_up:
            return self._engine.status()
        return RunnerStatus(ready=False, alive=not (self._task and self._task.done()))

    async def start(self) -> None:
        self._engine = await self._launch()
        self._task = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._engine:
            await self._engine.close()
            self._engine = None

    async def _supervise(self) -> None:
        delays = iter(RESTART_DELAYS)
        while self._engine:
            started = time.monotonic()
            logger.warning("vLLM's engine %s.", await self._engine.watch())
            await self._engine.close()
            if time.monotonic() - started >= STEADY_SECONDS:
                delays = iter(RESTART_DELAYS)
            self._engine = await self._restart(delays)
        logger.error("vLLM's engine keeps failing, and will not be started again.")

    async def _restart(self, delays: Iterator[float]) -> VllmEngine | None:
        for delay in delays:
            await asyncio.sleep(delay)
            logger.warning("Starting vLLM's engine again.")
            try:
                return await self._launch()
            except Exception as error:
                logger.error("The restart failed: %s", first_line(error))
        return None
