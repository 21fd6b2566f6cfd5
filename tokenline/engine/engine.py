"""One request's life: admit, encode, run, decode, count.

Each request runs in a task of its own, which holds its place in the queue and its adapter. The
reader only empties an outbox, so letting go of a stream needs no await and cannot be interrupted.
"""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenline import layout
from tokenline.callers import ADMIN, ANYONE, Caller
from tokenline.contract import ModelInfo, Runner, RunnerStatus
from tokenline.engine.admission import Admission
from tokenline.engine.defaults import GenerationDefaults
from tokenline.engine.generation import Generation
from tokenline.engine.jobs import check_limits, job_of_choice, make_job
from tokenline.engine.offload import offload, offload_unless_tiny
from tokenline.engine.reply_budget import ReplyBudget
from tokenline.errors import StartupError, TokenlineError, UnavailableError, UnsupportedError, shown
from tokenline.events import EVENTS_PER_TURN, Done, Event, Start
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.hub import model_folder
from tokenline.metrics import Metrics
from tokenline.request import Request
from tokenline.settings import Settings
from tokenline.text.codec import Codec

if TYPE_CHECKING:
    from adapters.registry import AdapterRegistry, Entry

MAX_ADAPTER_CODECS = 8
logger = logging.getLogger("tokenline")


class Engine:
    """Holds the model, its tokenizer and its adapters, and turns each `Request` into events."""

    info: ModelInfo
    codec: Codec
    adapters: "AdapterRegistry"
    _runner: Runner

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.metrics = Metrics()
        self.defaults = GenerationDefaults()
        self._admission = Admission(
            settings.max_num_seqs, settings.max_queue, settings.max_queue_seconds
        )
        self._grammars = GrammarCompiler()
        self._open: dict[Generation, asyncio.Task[None]] = {}
        self._adapter_codecs: OrderedDict[str, asyncio.Future[Codec]] = OrderedDict()
        self._serving = False

    async def start(self, runner: Runner | None = None) -> None:
        """Load the model and the adapters, or raise `StartupError`."""
        settings = self.settings
        for name in (self.model_name, *settings.served_model_aliases):
            if name in settings.adapters:
                raise StartupError(f"TOKENLINE_ADAPTERS: {shown(name)} is the model's name")
        folder = await asyncio.to_thread(model_folder, settings.model)
        draft_folder = await asyncio.to_thread(_draft_folder, settings.draft_model)
        if settings.generation_config == "auto":
            self.defaults = GenerationDefaults.read(folder)
        config = settings.runner_config(folder, draft_folder)
        self._runner = runner or layout.make_runner(settings, config)
        self.codec = await asyncio.to_thread(
            Codec.load,
            folder,
            chat_template=settings.chat_template,
            trust_remote_code=settings.trust_remote_code,
        )
        self.info = await self._runner.start()
        try:
            self.adapters = layout.make_registry(settings, self._runner, self._adapter_codec)
            await self.adapters.start()
        except BaseException:
            await self._runner.stop()
            raise
        self._serving = True

    async def stop(self) -> None:
        self._serving = False
        tasks = list(self._open.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._grammars.close()
        await self._runner.stop()

    def status(self) -> RunnerStatus:
        status = self._runner.status()
        waiting = status.waiting + self._admission.waiting
        return replace(status, ready=status.ready and self._serving, waiting=waiting)

    async def adapter_entries(self, caller: Caller) -> list["Entry"]:
        """The adapters that exist for this caller."""
        return [entry for entry in await self.adapters.entries() if caller.may_use(entry.name)]

    async def codec_for(self, adapter: str | None, caller: Caller = ANYONE) -> Codec:
        async with self._using(adapter) as (codec, _, _):
            return codec

    async def stream(
        self, request: Request, budget: ReplyBudget | None = None
    ) -> AsyncGenerator[Event, None]:
        """Whatever can be known beforehand is raised before `Start`. Closing cancels the work."""
        generation = Generation(request, self._runner, self._admission, self.metrics)
        budget = budget or ReplyBudget(self.settings, is_whole=False)
        task = asyncio.create_task(self._serve(request, generation, budget))
        self._open[generation] = task
        task.add_done_callback(lambda _: self._close(generation))
        try:
            for count in itertools.count(1):
                if count % EVENTS_PER_TURN == 0:  # or a backlog would keep the loop to itself
                    await asyncio.sleep(0)
                event = await generation.outbox.get()
                if isinstance(event, TokenlineError):
                    raise event
                yield event
                if isinstance(event, Done):
                    return
        finally:
            task.cancel()

    def cancel(self, request_id: str, caller: Caller = ANYONE) -> bool:
        """End a stream's open choices with `cancelled`. False if the caller has no such stream."""
        found = [
            generation
            for generation in self._open
            if generation.id == request_id and caller.id in (generation.caller.id, ADMIN.id)
        ]
        for generation in found:
            generation.cancel()
        return bool(found)

    async def _serve(self, request: Request, generation: Generation, budget: ReplyBudget) -> None:
        outcome = "cancelled"
        try:
            await self._generate(request, generation, budget)
            outcome = ",".join(sorted(set(generation.finish_reasons.values())))
            generation.outbox.put_nowait(Done(generation.usage))
        except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit):
            self.metrics.finish_reasons["cancelled"] += request.n - len(generation.finish_reasons)
            raise
        except TokenlineError as error:
            outcome = error.code
            generation.outbox.put_nowait(error)
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("%s failed", generation.id)
            outcome = TokenlineError.code
            message = f"the server failed; its log has the cause under {generation.id}"
            generation.outbox.put_nowait(TokenlineError(message))
        finally:
            _log(request, generation, outcome)

    async def _generate(
        self, request: Request, generation: Generation, budget: ReplyBudget
    ) -> None:
        check_limits(request, self.settings)
        if not self.status().ready:
            raise UnavailableError("the model is not ready")
        async with (
            self._admission.admit(request.n) as deadline,
            self._using(request.adapter) as (codec, info, digest),
        ):
            prompt, job = await offload(
                request.size_bytes, lambda: make_job(request, codec, info, digest, self.defaults)
            )
            job = budget.fit(request, job)
            ignored: Sequence[str] = ()
            if prompt.constraint:
                grammar, ignored = await self._grammars.compile(prompt.constraint, codec.vocabulary)
                job = replace(job, grammar=grammar)
            await self._runner.check(job)
            jobs = [job_of_choice(job, index) for index in range(request.n)]
            replies = await offload_unless_tiny(
                request.n * len(prompt.ids),
                lambda: [codec.reply(request, prompt, i, job.end_ids) for i in range(request.n)],
            )
            adapter = request.adapter
            named = dict(adapter) if isinstance(adapter, Mapping) else adapter
            start = Start(
                generation.id, self.model_name, named, prompt.ids, [*prompt.ignored, *ignored]
            )
            generation.outbox.put_nowait(start)
            await generation.run(jobs, replies, deadline)

    def _close(self, generation: Generation) -> None:
        if self._open.pop(generation).cancelled():  # by `stop`, if anyone still reads
            generation.outbox.put_nowait(UnavailableError("the service is stopping"))

    @asynccontextmanager
    async def _using(
        self, adapter: str | Mapping[str, float] | None
    ) -> AsyncIterator[tuple[Codec, ModelInfo, str | None]]:
        """Pin an adapter, and give its tokenizer, its vocabulary size and its digest."""
        if adapter is None:
            yield self.codec, self.info, None
            return
        if not isinstance(adapter, str) and not self.info.runs_blends:
            raise UnsupportedError("a blend of adapters needs the pytorch backend", param="adapter")
        async with self.adapters.use(adapter) as held:
            codec = self.codec
            if held.tokenizer_files:
                codec = await self._adapter_codec(held.tokenizer_digest, held.tokenizer_files)
            yield codec, replace(self.info, vocab_size=held.vocab_size), held.digest

    async def _adapter_codec(self, digest: str, files: Mapping[str, bytes]) -> Codec:
        """Trainers copy one tokenizer into every adapter's folder, so codecs are shared."""
        codecs = self._adapter_codecs
        if digest not in codecs:
            codecs[digest] = asyncio.ensure_future(asyncio.to_thread(self.codec.for_adapter, files))
            if len(codecs) > MAX_ADAPTER_CODECS:
                codecs.popitem(last=False)
        codecs.move_to_end(digest)
        return await asyncio.shield(codecs[digest])


def _draft_folder(source: str | None) -> Path | None:
    try:
        return model_folder(source) if source else None
    except StartupError as error:
        raise StartupError(str(error).replace("TOKENLINE_MODEL", "TOKENLINE_DRAFT_MODEL")) from None


def _log(request: Request, generation: Generation, outcome: str) -> None:
    usage = generation.usage
    logger.info(
        "%s %s adapter=%s prompt_tokens=%d cached_tokens=%d completion_tokens=%d seconds=%.2f",
        generation.id,
        outcome,
        shown(request.adapter),
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        time.monotonic() - generation.began,
    )
