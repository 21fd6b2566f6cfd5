"""The pooling runner: a thread that runs batches, and the event loop's side of it."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING

import numpy as np

from tokenline.contract import Adapter, LoadedAdapter, RunnerStatus
from tokenline.errors import TokenlineError, UnavailableError
from tokenline.pooling_contract import PoolingConfig, PoolingInfo, PoolingJob, Vector

from .backlog import Backlog, PoolCall, Taken
from .threads import limit_torch_threads

if TYPE_CHECKING:
    from .model import TorchPoolingModel

STOP_SECONDS = 30  # how long `stop` waits for a batch to return
MAX_REST_SECONDS = 0.5

Loaded = tuple["TorchPoolingModel", PoolingInfo]
logger = logging.getLogger("tokenline")


def _load_model(config: PoolingConfig) -> Loaded:
    from .load import load_model  # imports transformers, which takes seconds

    return load_model(config)


class TorchPoolingRunner:
    """The `PoolingRunner` for a model in this process. `stop` ends its thread.

    That thread calls `is_generating` to learn whether a language model needs the cores too.
    """

    def __init__(
        self,
        config: PoolingConfig,
        is_generating: Callable[[], bool] = lambda: False,
        load: Callable[[PoolingConfig], Loaded] = _load_model,
    ) -> None:
        self._config, self._is_generating, self._load = config, is_generating, load
        self._model: TorchPoolingModel | None = None  # set while it takes jobs
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()  # guards the rest
        self._backlog = Backlog()
        self._running: list[Taken] = []
        self._stopped = False

    @property
    def description(self) -> str:
        """Which path runs the model."""
        return self._ready().description

    async def start(self) -> PoolingInfo:
        started: Future[Loaded] = Future()
        started.set_running_or_notify_cancel()
        # A daemon, so that a hung batch cannot keep the process from exiting.
        self._thread = threading.Thread(
            target=self._main, args=(started,), name="pooling", daemon=True
        )
        self._thread.start()
        try:
            model, info = await asyncio.wrap_future(started)
        except BaseException:
            self._shut()
            raise
        self._model = None if self._stopped else model
        logger.info("The %s model runs on %s.", self._config.task, model.description)
        return info

    async def stop(self) -> None:
        self._shut()
        if self._thread:
            await asyncio.to_thread(self._thread.join, STOP_SECONDS)

    def status(self) -> RunnerStatus:
        with self._changed:
            return RunnerStatus(
                ready=self._model is not None,
                alive=not self._stopped,
                running=len(self._running),
                waiting=sum(len(call.jobs) - call.num_taken for call in self._backlog.calls),
            )

    async def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        model = self._ready()

        def load() -> LoadedAdapter:
            with limit_torch_threads(1):
                return model.load_adapter(adapter)

        return await asyncio.to_thread(load)

    async def unload_adapter(self, digest: str) -> None:
        # A job that was just cancelled may still be in the batch that runs. That batch may then
        # fail, and its other jobs run again.
        if self._model:
            self._model.unload_adapter(digest)

    async def pool(self, jobs: Sequence[PoolingJob]) -> list[Vector]:
        call = PoolCall(jobs)
        with self._changed:
            self._ready()
            if not jobs:
                return []
            self._backlog.add(call)
            self._changed.notify()
        return await asyncio.wrap_future(call.result)

    def _ready(self) -> "TorchPoolingModel":
        if self._model is None:
            raise UnavailableError("The model is not running.")
        return self._model

    def _shut(self) -> None:
        with self._changed:
            self._stopped, self._model = True, None
            for call in {*self._backlog.calls, *(call for call, _ in self._running)}:
                _fail(call, UnavailableError("The model has stopped."))
            self._changed.notify()

    # What follows runs on the model's thread.

    def _main(self, started: Future[Loaded]) -> None:
        try:
            model, info = self._load(self._config)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result((model, info))
        try:
            with limit_torch_threads(model.torch_threads):
                while batch := self._next_batch(model.batch_tokens):
                    began = time.monotonic()
                    _run(model, batch)
                    if model.device.type == "cpu" and self._is_generating():
                        self._rest(min(time.monotonic() - began, MAX_REST_SECONDS))
        finally:
            self._shut()
            model.close()

    def _rest(self, seconds: float) -> None:
        """Leave the cores to the language model.

        Its threads wait for each other many times in a step, so while a batch takes cores from
        them, it gets less than its half. Streams come first, because people are reading them.
        """
        with self._changed:
            self._running = []
            self._changed.wait_for(lambda: self._stopped, seconds)

    def _next_batch(self, max_tokens: int) -> list[Taken]:
        """Waits for one. It is empty once the runner has stopped."""
        with self._changed:
            while not self._stopped:
                self._running = self._backlog.take(max_tokens)
                if self._running:
                    return self._running
                self._changed.wait()
        return []


def _run(model: "TorchPoolingModel", batch: Sequence[Taken]) -> None:
    """If the batch fails, each job runs again alone, so that only the one at fault fails."""
    try:
        vectors = model.forward([job for _, job in batch])
        if not np.isfinite(vectors).all():
            raise ArithmeticError("the model's output is not finite")
    except Exception:
        if len(batch) > 1:
            for taken in batch:
                if not taken.call.result.done():
                    _run(model, [taken])
        elif not batch[0].call.result.done():
            logger.exception("An input to the embedding or rerank model failed.")
            _fail(batch[0].call, TokenlineError("The model failed on an input."))
        return
    for (call, _), vector in zip(batch, vectors, strict=True):
        call.vectors.append(vector)
        if len(call.vectors) == len(call.jobs):
            with contextlib.suppress(InvalidStateError):  # it was cancelled
                call.result.set_result(call.vectors)


def _fail(call: PoolCall, error: TokenlineError) -> None:
    with contextlib.suppress(InvalidStateError):  # it has ended already
        call.result.set_exception(error)
