"""One request's life: admit, encode, run, decode, count.

Each request runs in a task of its own, which holds its place in the queue and its adapter. The
reader only empties an outbox, so letting go of a stream needs no await and cannot be interrupted.
"""

import asyncio
import hashlib
import itertools
import json
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenline import layout
from tokenline.callers import ADMIN, ANYONE, CURRENT_CALLER, Caller
from tokenline.contract import Job, ModelInfo, Runner, RunnerStatus
from tokenline.engine.accounts import Accounts
from tokenline.engine.admission import Admission
from tokenline.engine.choice import Choice, can_go_on
from tokenline.engine.defaults import GenerationDefaults
from tokenline.engine.generation import Generation
from tokenline.engine.jobs import check_limits, job_of_choice, make_job
from tokenline.engine.log import add_tenant, log_generation
from tokenline.engine.offload import offload, offload_unless_tiny
from tokenline.engine.reasoning_limit import ReasoningLimit
from tokenline.engine.reply_budget import ReplyBudget
from tokenline.errors import StartupError, TokenlineError, UnavailableError, UnsupportedError, shown
from tokenline.events import EVENTS_PER_TURN, Done, Event, Start
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.hub import model_folder
from tokenline.keys import KeysFile
from tokenline.metrics import AdapterActivity, Metrics
from tokenline.request import Request
from tokenline.settings import Settings
from tokenline.text.codec import Codec

if TYPE_CHECKING:
    from adapters.registry import AdapterRegistry, Entry
    from adapters.resolver import PinnedAdapter

MAX_ADAPTER_CODECS = 8
logger = logging.getLogger("tokenline")
logger.addFilter(add_tenant)


class Engine:
    """Holds the model, its tokenizer and its adapters, and turns each `Request` into events."""

    folder: Path  # the model's
    info: ModelInfo
    codec: Codec
    adapters: "AdapterRegistry"
    _runner: Runner

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.metrics = Metrics()
        self.defaults = GenerationDefaults()
        self.keys = KeysFile(settings.keys_file) if settings.keys_file else None
        self.accounts = Accounts()
        self._admission = Admission(settings, self._lacks_memory)
        self._grammars = GrammarCompiler()
        self._open: dict[Generation, asyncio.Task[None]] = {}
        self._adapter_codecs: OrderedDict[str, asyncio.Future[Codec]] = OrderedDict()
        self._serving = False

    async def start(self, runner: Runner | None = None) -> None:
        """Load the model and the adapters, or raise `StartupError`."""
        settings = self.settings
        for name in settings.model_names:
            if name in settings.adapters:
                raise StartupError(f"TOKENLINE_ADAPTERS: {shown(name)} is the model's name")
        self.folder = folder = await asyncio.to_thread(model_folder, settings.model)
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
        await self.adapters.stop()
        await self._runner.stop()

    def status(self) -> RunnerStatus:
        status = self._runner.status()
        waiting = status.waiting + self._admission.places.num_waiting
        return replace(status, ready=status.ready and self._serving, waiting=waiting)

    def render_metrics(self, caller: Caller) -> str:
        """In Prometheus' text format. It names only the adapters that the caller may use."""
        running: set[str] = set()
        waiting: set[str] = set()
        for generation in self._open:
            if (name := generation.adapter_name) and caller.may_use(name):
                (running if generation.num_running else waiting).add(name)
        activity = AdapterActivity(
            running, waiting, self.info.adapters_per_batch or self.settings.max_num_seqs
        )
        return self.metrics.render(self.status(), self.adapters, activity, self.keys)

    async def adapter_entries(self, caller: Caller) -> list["Entry"]:
        """The adapters that exist for this caller."""
        return [entry for entry in await self.adapters.entries() if caller.may_use(entry.name)]

    async def codec_for(
        self, adapter: str | None, caller: Caller = ANYONE, user: str | None = None
    ) -> Codec:
        async with self._using(adapter, caller, user) as (codec, _, _):
            return codec

    async def stream(
        self, request: Request, budget: ReplyBudget | None = None
    ) -> AsyncGenerator[Event, None]:
        """Whatever can be known beforehand is raised before `Start`. Closing cancels the work."""
        generation = Generation(request, self._admission.places, self.metrics, self.accounts)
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
        CURRENT_CALLER.set(request.caller)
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
            log_generation(request, generation, outcome)

    async def _generate(
        self, request: Request, generation: Generation, budget: ReplyBudget
    ) -> None:
        check_limits(request, self.settings)
        if not self.status().ready:
            raise UnavailableError("the model is not ready")
        allowance = self.accounts.allowance(request.caller)
        allowance.check(request.id, 0)
        # With no `user`, the prompts of one list still stay on one version, as they share an id.
        using = self._using(request.adapter, request.caller, request.user or request.id)
        async with self._admission.admit(request) as ticket, using as (codec, info, used):
            digest = used.digest if used else None
            prompt, job = await offload(
                request.size_bytes, lambda: make_job(request, codec, info, digest, self.defaults)
            )
            job = self._with_caller(budget.fit(request, job), request)
            ignored: Sequence[str] = ()
            if prompt.constraint:
                grammar, ignored = await self._grammars.compile(prompt.constraint, codec.vocabulary)
                job = replace(job, grammar=grammar)
            await self._runner.check(job)
            limit = await ReasoningLimit.prepare(
                prompt, job, codec.vocabulary, self._grammars, self._runner
            )
            replies = await offload_unless_tiny(
                request.n * len(prompt.ids),
                lambda: [codec.reply(request, prompt, i, job.end_ids) for i in range(request.n)],
            )
            choices = [
                Choice(i, job_of_choice(job, i), reply, self._runner, limit, can_go_on(job, info))
                for i, reply in enumerate(replies)
            ]
            allowance.check(request.id, len(prompt.ids))
            adapter = request.adapter
            start = Start(
                generation.id,
                self.model_name,
                dict(adapter) if isinstance(adapter, Mapping) else adapter,
                prompt.ids,
                [*prompt.ignored, *ignored],
                adapter_digest=digest,
                adapter_version=used.version if used else None,
            )
            await generation.run(start, used.name if used else None, ticket, choices)

    def _with_caller(self, job: Job, request: Request) -> Job:
        caller = request.caller
        if caller.tenant or request.cache_salt:
            salts = json.dumps([caller.tenant, request.cache_salt or ""])
            job = replace(job, cache_salt=hashlib.sha256(salts.encode()).hexdigest())
        return replace(job, caller=caller.id, weight=caller.weight) if self.keys else job

    def _lacks_memory(self) -> bool:
        """The runner never gets more jobs than it has places, so one that waits may lack pages."""
        status = self._runner.status()
        return status.waiting > 0 and status.kv_usage > 0.5

    def _close(self, generation: Generation) -> None:
        if self._open.pop(generation).cancelled():  # by `stop`, if anyone still reads
            generation.outbox.put_nowait(UnavailableError("the service is stopping"))

    @asynccontextmanager
    async def _using(
        self, adapter: str | Mapping[str, float] | None, caller: Caller, user: str | None = None
    ) -> AsyncIterator[tuple[Codec, ModelInfo, "PinnedAdapter | None"]]:
        """Pin an adapter, and give its tokenizer and its vocabulary size with it."""
        if adapter is None:
            yield self.codec, self.info, None
            return
        if not isinstance(adapter, str) and not self.info.runs_blends:
            raise UnsupportedError("a blend of adapters needs the pytorch backend", param="adapter")
        async with self.adapters.use(adapter, user, caller.may_use) as used:
            codec = self.codec
            if used.tokenizer_files:
                codec = await self._adapter_codec(used.tokenizer_digest, used.tokenizer_files)
            yield codec, replace(self.info, vocab_size=used.vocab_size), used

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
