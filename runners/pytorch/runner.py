"""The PyTorch runner: a model thread that batches, and the event loop's side of it.

The loop sends the thread commands, which it carries out between steps. The thread hands the loop
all of a step's outcomes at once, and never waits for a reader: an unread job runs to its end, gives
up its pages, and leaves at most `max_tokens` steps in its queue.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch

from tokenline.contract import (
    Adapter,
    Image,
    Job,
    LoadedAdapter,
    ModelInfo,
    PreparedImage,
    RunnerConfig,
    RunnerStatus,
    Step,
)
from tokenline.errors import (
    AdapterError,
    StartupError,
    TokenlineError,
    UnavailableError,
    UnsupportedError,
    first_line,
)
from tokenline.grammars.matcher import Matchers

from .loop.batcher import Batcher, Outcome, is_last
from .loop.task import Task
from .model import Model
from .prompt_images import PromptImages
from .sampling import Sampler
from .startup import Started, refuse_vllm_settings, start_up
from .watchdog import Watchdog

if TYPE_CHECKING:
    from .vision.encoder import ImageEncoder

STOP_SECONDS = 30  # how long `stop` waits for a step to return
WATCH_SECONDS = 1.0  # between two looks at the watchdog
HUNG = "A step of the model hangs."

logger = logging.getLogger("tokenline")


def _load_model(config: RunnerConfig) -> Model:
    from .load import load_model  # imports transformers, which takes seconds

    return load_model(config)


def _load_adapter(model: Model, encoder: "ImageEncoder | None", adapter: Adapter) -> LoadedAdapter:
    """Fit an adapter to the model and its vision tower, or raise `AdapterError`.

    It uses one thread, as PyTorch's others would wait for the model's cores at each operation. That
    count belongs to the calling thread, so the model's thread keeps its own.
    """
    if adapter.invocation_ids and model.info.is_encoder_decoder:
        raise AdapterError("it is an activated LoRA, which needs a decoder-only model")
    if max(adapter.invocation_ids, default=0) >= model.info.vocab_size:
        raise AdapterError("its alora_invocation_tokens are not in the base model's vocabulary")
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        loaded = model.load_adapter(adapter)
        tower_bytes = encoder.load_adapter(adapter) if encoder else 0
        return dataclasses.replace(loaded, size_bytes=loaded.size_bytes + tower_bytes)
    finally:
        torch.set_num_threads(count)


class PyTorchRunner:
    """The `Runner` that batches jobs on a model in this process. `stop` ends its thread."""

    def __init__(
        self, config: RunnerConfig, load: Callable[[RunnerConfig], Model] = _load_model
    ) -> None:
        self._config = config
        self._load = load
        self._matchers = Matchers()
        self._watchdog = Watchdog()
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._batcher: Batcher | None = None  # set while it takes jobs
        self._image_encoder: ImageEncoder | None = None
        self._stopped = False
        # The rest belongs to the event loop.
        self._open: dict[Task, asyncio.Queue[Step | TokenlineError]] = {}
        self._vocab_sizes: dict[str | None, int] = {}  # by adapter
        self._invocations: dict[str | None, Sequence[int]] = {None: ()}
        self._unloading: dict[str, asyncio.Event] = {}
        self._next_watch: asyncio.TimerHandle | None = None
        self._is_hung = False

    @property
    def description(self) -> str:
        """Which path runs the model, and why."""
        return self._ready().model.description

    async def start(self) -> ModelInfo:
        refuse_vllm_settings(self._config)
        started: Future[Started] = Future()
        started.set_running_or_notify_cancel()
        # A daemon, so that a hung step cannot keep the process from exiting.
        self._thread = threading.Thread(
            target=self._main, args=(asyncio.get_running_loop(), started), name="model", daemon=True
        )
        self._thread.start()
        try:
            batcher, info, self._image_encoder = await asyncio.wrap_future(started)
        except BaseException:
            self._shut()
            raise
        self._batcher = None if self._stopped else batcher
        self._vocab_sizes[None] = info.vocab_size
        self._watch()
        return info

    async def stop(self) -> None:
        self._shut()
        if self._thread:
            await asyncio.to_thread(self._thread.join, STOP_SECONDS)

    def status(self) -> RunnerStatus:
        if self._batcher is None:
            return RunnerStatus(ready=False, alive=not self._stopped)
        scheduler = self._batcher.scheduler
        healthy = not self._watchdog.is_hung()
        return RunnerStatus(
            ready=healthy,
            alive=healthy,
            running=len(scheduler.running),
            waiting=sum(task.state == "waiting" for task in self._open),
            kv_usage=scheduler.caches.usage,
        )

    async def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        if unloading := self._unloading.get(adapter.digest):
            await unloading.wait()
        model = self._ready().model
        loaded = await asyncio.to_thread(_load_adapter, model, self._image_encoder, adapter)
        self._vocab_sizes[adapter.digest] = loaded.vocab_size
        self._invocations[adapter.digest] = adapter.invocation_ids
        return loaded

    async def unload_adapter(self, digest: str) -> None:
        if self._batcher is None or self._vocab_sizes.pop(digest, None) is None:
            return
        del self._invocations[digest]
        if self._image_encoder:
            self._image_encoder.unload_adapter(digest)
        batcher, loop = self._batcher, asyncio.get_running_loop()
        done = self._unloading[digest] = asyncio.Event()
        # Between steps: a job that was just cancelled may still be in the one that is running.
        self._commands.put(lambda: batcher.unload_adapter(digest))
        self._commands.put(lambda: loop.call_soon_threadsafe(self._unloaded, digest))
        await done.wait()

    async def prepare_image(self, image: Image, cache_salt: str = "") -> PreparedImage:
        return await self._ready_for_images().prepare(image, cache_salt)

    async def check(self, job: Job) -> None:
        info = self._ready().model.info
        if info.is_encoder_decoder and job.sampling.prompt_logprobs is not None:
            raise UnsupportedError(
                "An encoder-decoder model gives no logprobs for its prompt.",
                param="prompt_logprobs",
            )
        if job.grammar:
            await self._matchers.make(job.grammar)
        if job.images:
            self._ready_for_images().check(job)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        matcher = None
        if job.grammar:
            matcher = await self._matchers.make(job.grammar)
        images = await self._encode_images(job) if job.images else None
        self._ready()
        if job.adapter not in self._vocab_sizes:
            raise TokenlineError("The request's adapter is not loaded.")
        invocation_ids = self._invocations[job.adapter]
        make_sampler = functools.partial(Sampler, job, self._vocab_sizes[job.adapter], matcher)
        # Earlier output is gone through token by token, which may take long.
        sampler = await asyncio.to_thread(make_sampler) if job.output_ids else make_sampler()
        task, scheduler = Task(job, sampler, invocation_ids, images), self._ready().scheduler
        outcomes = self._open[task] = asyncio.Queue()
        self._commands.put(lambda: scheduler.add(task))
        try:
            while True:
                outcome = await outcomes.get()
                if isinstance(outcome, TokenlineError):
                    raise outcome
                yield outcome
                if outcome.finish_reason:
                    return
        finally:
            if self._open.pop(task, None):
                self._commands.put(lambda: scheduler.end(task))

    async def _encode_images(self, job: Job) -> PromptImages:
        try:
            return await self._ready_for_images().encode(job)
        except TokenlineError:
            raise
        except Exception as error:
            self._ready()  # it may only have been stopped
            logger.exception("The vision tower failed on an image.")
            raise TokenlineError("The model failed on an image.") from error

    def _ready_for_images(self) -> "ImageEncoder":
        self._ready()
        if self._image_encoder is None:
            raise UnsupportedError("This model is served for text only.", param="messages")
        return self._image_encoder

    def _ready(self) -> Batcher:
        if self._batcher is None:
            raise UnavailableError("The model is not running.")
        if self._is_hung and self._watchdog.is_hung():
            raise UnavailableError(HUNG)
        return self._batcher

    def _watch(self) -> None:
        """Fail what waits on a hung step, whether or not anything probes the service."""
        if self._batcher is None:
            return
        self._next_watch = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._watch)
        was_hung, self._is_hung = self._is_hung, self._watchdog.is_hung()
        if not self._is_hung:
            return
        if not was_hung:
            logger.error("%s Its %d open sequences fail.", HUNG, len(self._open))
        for task in self._open:  # for when the step returns after all
            self._commands.put(functools.partial(self._batcher.scheduler.end, task))
        self._fail_waiters(HUNG)

    def _deliver(self, outcomes: list[Outcome]) -> None:
        for task, outcome in outcomes:
            if task in self._open:
                self._open[task].put_nowait(outcome)
                if is_last(outcome):
                    del self._open[task]

    def _unloaded(self, digest: str) -> None:
        if done := self._unloading.pop(digest, None):
            done.set()

    def _shut(self) -> None:
        self._stopped = True
        self._batcher = None
        self._commands.put(lambda: None)  # wakes the thread
        if self._next_watch:
            self._next_watch.cancel()
        self._fail_waiters("The model has stopped.")

    def _fail_waiters(self, message: str) -> None:
        self._deliver([(task, UnavailableError(message)) for task in self._open])
        for digest in list(self._unloading):
            self._unloaded(digest)

    # What follows runs on the model thread.

    def _main(self, loop: asyncio.AbstractEventLoop, started: Future[Started]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                parts = start_up(self._config, self._load, stack)
            except BaseException as error:
                if not isinstance(error, StartupError):
                    logger.debug("The model did not load.", exc_info=True)
                    error = StartupError(f"The model did not load: {first_line(error)}")
                started.set_exception(error)
                return
            started.set_result(parts)
            try:
                with torch.inference_mode():
                    self._serve(parts.batcher, loop)
            except BaseException:
                if not loop.is_closed():
                    logger.exception("The model thread died.")
                    loop.call_soon_threadsafe(self._shut)

    def _serve(self, batcher: Batcher, loop: asyncio.AbstractEventLoop) -> None:
        outcomes: list[Outcome] = []
        while not self._stopped:
            self._watchdog.begin()
            while not self._commands.empty():
                self._commands.get()()
            plan = batcher.scheduler.schedule()
            # Only now, so that the loop's work on them overlaps the step and does not delay it.
            if outcomes:
                loop.call_soon_threadsafe(self._deliver, outcomes)
            has_work = bool(plan) or batcher.is_busy
            outcomes = batcher.run(plan) if has_work else []
            self._watchdog.end()
            if not has_work and not self._stopped:
                self._commands.get()()
