"""One vLLM engine, from the start of its processes to their end.

Once it has ended, nothing waits on it: vLLM itself leaves calls to a dead engine pending.
"""

import asyncio
import atexit
import contextlib
import itertools
import logging
import multiprocessing
import signal
from collections.abc import AsyncGenerator, Awaitable
from multiprocessing import resource_tracker
from typing import Any, Self

import psutil
from vllm import envs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import PrometheusStatLogger

from tokenline.contract import RunnerStatus
from tokenline.errors import StartupError, TokenlineError, UnavailableError

from .reaper import Reaper, kill_trees

logger = logging.getLogger("tokenline")

POLL_SECONDS = 0.1
PING_SECONDS = 1.0
EXIT_SECONDS = 5.0
ENDED = "The model's engine has stopped."

_launching = asyncio.Lock()  # one at a time, so that a new child process is known to be ours


class VllmEngine:
    """vLLM's `AsyncLLM` and its processes. `launch` starts them, and `close` ends them."""

    llm: Any

    def __init__(self) -> None:
        self._processes: set[psutil.Process] = set()
        self._workers: list[psutil.Process] = []  # this machine's, if the model spans several
        self._stats: dict[int, Any] = {}  # the latest of each data-parallel scheduler
        self._request_ids = map(str, itertools.count())
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @classmethod
    async def launch(cls, config: Any, reaper: Reaper) -> Self:
        engine = cls()
        async with _launching:
            await engine._spawn(config, reaper)
        try:
            async with asyncio.timeout(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS):
                await engine.llm.collective_rpc("protect_seeds")
                await engine.llm.collective_rpc("prepare_stage")
                if config.parallel_config.nnodes_within_dp > 1:
                    await engine._join_nodes(config)
                # Otherwise the first request asks this, and would wait for ever on a dead engine.
                await engine.llm.get_supported_tasks()
        except BaseException:
            await engine.close()
            raise
        return engine

    async def _spawn(self, config: Any, reaper: Reaper) -> None:
        others = set(multiprocessing.active_children())
        made = asyncio.create_task(asyncio.to_thread(_make_llm, config, self._stats))

        async def follow() -> None:
            """vLLM names its processes only once the model has loaded, which can take minutes."""
            await asyncio.wait([made], timeout=POLL_SECONDS)
            for child in set(multiprocessing.active_children()) - others:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process = psutil.Process(child.pid)
                    workers = process.children(recursive=True) if made.done() else []
                    self._processes |= {process, *workers}
            reaper.watch(self._processes)

        try:
            while not made.done():
                await follow()
        except asyncio.CancelledError:
            while not made.done():
                await follow()
                await asyncio.to_thread(self._kill)
            if not made.exception():
                await asyncio.to_thread(made.result().shutdown)
            raise
        if error := made.exception():
            await asyncio.to_thread(self._kill)
            if self._processes:  # the cause was raised, and logged, in another process
                raise StartupError("vLLM's engine failed to start; its log says why") from error
            raise error
        self.llm = made.result()
        atexit.register(self._kill)  # without `close`, Python would wait for it at exit

    async def _join_nodes(self, config: Any) -> None:
        pids = await self.llm.collective_rpc("join_nodes", args=(config.model_config.seed,))
        self._workers = [
            psutil.Process(pid) for pid in pids[: config.parallel_config.local_world_size]
        ]

    def _kill(self) -> None:
        kill_trees(self._processes)

    @property
    def is_up(self) -> bool:
        return not self._ended.done() and not self.llm.errored

    def status(self) -> RunnerStatus:
        # The scheduler's counts are a step old, and lack the jobs that are on their way to it.
        num_jobs, stats = self.llm.get_num_unfinished_requests(), self._stats.values()
        running = min(sum(each.num_running_reqs for each in stats), num_jobs)
        kv_usage = max((each.kv_cache_usage for each in stats), default=0.0)
        return RunnerStatus(
            ready=True, alive=True, running=running, waiting=num_jobs - running, kv_usage=kv_usage
        )

    async def call(self, call: Awaitable[Any]) -> Any:
        """Await a method of `llm`, or raise `UnavailableError` if the engine ends first."""
        result = asyncio.ensure_future(call)
        try:
            await asyncio.wait([result, self._ended], return_when=asyncio.FIRST_COMPLETED)
            if not result.done() or result.cancelled() or (result.exception() and not self.is_up):
                raise UnavailableError(ENDED)
            return result.result()
        finally:
            result.cancel()

    async def generate(self, prompt: Any, params: Any, lora: Any) -> AsyncGenerator[Any, None]:
        if not self.is_up:
            raise UnavailableError(ENDED)
        outputs = self.llm.generate(prompt, params, next(self._request_ids), lora_request=lora)
        try:
            async with contextlib.aclosing(outputs):  # closing it aborts the request
                async for output in outputs:
                    yield output
        except Exception as error:
            if isinstance(error, EngineDeadError) or not self.is_up:
                raise UnavailableError(ENDED) from error
            logger.exception("vLLM failed on a request.")
            raise TokenlineError("vLLM failed on this request.") from error

    async def watch(self) -> str:
        """Wait until the engine fails, and say how.

        It answers a ping between two steps. So a busy one answers late, and a hung one never.
        """
        while self.is_up:
            ping = asyncio.create_task(self.llm.is_sleeping())
            try:
                # Counted, not timed: a stall of this process is no fault of the engine's.
                for _ in range(round(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS / PING_SECONDS)):
                    await asyncio.sleep(PING_SECONDS)
                    # The engine would go on waiting for the step of a node that is lost.
                    if not all(worker.is_running() for worker in self._workers):
                        return "has lost a node"
                    if ping.done() or not self.is_up:
                        break
                else:
                    return "hangs"
            finally:
                if not ping.cancel() and not ping.cancelled():
                    ping.exception()  # a dead engine's, which asyncio would log as unseen
        return "died"

    async def close(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
            self.llm.output_processor.propagate_error(EngineDeadError())
        if handler := self.llm.output_handler:
            handler.cancel()  # vLLM does this last, so the handler may log the end as a crash
        # One that still answers gets to free its workers' shared memory.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(EXIT_SECONDS):
                await self.llm.engine_core.call_utility_async("shutdown")
        await asyncio.to_thread(self._kill)
        await asyncio.to_thread(self.llm.shutdown)
        atexit.unregister(self._kill)


def _make_llm(config: Any, stats: dict[int, Any]) -> Any:
    """Its processes inherit this thread's signal mask, and so outlast a request to stop.

    `bentoml serve` sends SIGTERM to the worker's children too, while open streams still need them.
    """
    resource_tracker.ensure_running()  # its start would clear the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        recorders = [_recorder(stats)]
        return AsyncLLM.from_vllm_config(config, stat_loggers=recorders, disable_log_stats=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _recorder(latest: dict[int, Any]) -> Any:
    """A stat logger that stands in for vLLM's Prometheus one, whose labels have no bound."""

    class Recorder(PrometheusStatLogger):  # type: ignore[misc]
        def record(self, stats: Any, *_: Any, engine_idx: int = 0, **__: Any) -> None:
            if stats is not None:
                latest[engine_idx] = stats

        def _ignore(self, *_: Any, **__: Any) -> None:
            pass

        __init__ = log_engine_initialized = record_admission_rejection = _ignore
        record_sleep_state = _ignore

    return Recorder
