"""One request's life: admit, encode, run, decode, count.

Each request runs in a task of its own, which holds its place in the queue and its adapter. The
reader only empties an outbox, so letting go of a stream needs no await and cannot be interrupted.
"""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenline import layout
from tokenline.callers import ADMIN, ANYONE, CURRENT_CALLER, Caller
from tokenline.catalog import Catalog, ModelTask
from tokenline.contract import Job, ModelInfo, Runner, RunnerStatus
from tokenline.engine.accounts import Accounts
from tokenline.engine.adapter_hosts import AdapterHosts
from tokenline.engine.admission import Admission
from tokenline.engine.choice import Choice, can_resume
from tokenline.engine.defaults import GenerationDefaults
from tokenline.engine.generation import Generation
from tokenline.engine.images import ImageLoader
from tokenline.engine.jobs import check_limits, job_of_choice, make_job
from tokenline.engine.log import add_tenant, log_generation
from tokenline.engine.logprob_budget import LogprobBudget
from tokenline.engine.offload import offload, offload_unless_tiny
from tokenline.engine.pooling import Pooling
from tokenline.engine.pooling_model import load_pooling_models
from tokenline.engine.reasoning_limit import ReasoningLimit
from tokenline.errors import TokenlineError, UnavailableError, UnsupportedError
from tokenline.events import EVENTS_PER_TURN, Done, Event, Start
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.hub import DRAFT_MODEL, model_folder
from tokenline.keys import KeysFile
from tokenline.metrics import AdapterActivity, Metrics
from tokenline.pooling_contract import PoolingRunner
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
    """Holds the models and their adapters, and turns each `Request` into events.

    Requests for embeddings and scores go to `pooling`, which shares the queue and the accounts.
    """

    catalog: Catalog
    folder: Path  # of `MODEL`
    adapters: "AdapterRegistry"
    adapter_hosts: AdapterHosts
    pooling: Pooling
    # The rest belongs to the language model, and is set only if `can_generate`.
    info: ModelInfo
    codec: Codec
    images: ImageLoader
    reads_images = False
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
        self._runners: dict[ModelTask, Runner | PoolingRunner] = {}
        self._started = AsyncExitStack()  # stops the runners
        self._serving = False

    async def start(self, runner: Runner | None = None) -> None:
        """Load the models and the adapters, or raise `StartupError`.

        `runner` is for the language model, in place of the one that the settings choose.
        """
        settings = self.settings
        self.catalog = catalog = await asyncio.to_thread(Catalog, settings)
        self.folder = catalog.main.folder
        async with AsyncExitStack() as started:
            # These come first, so that the KV cache is sized by the memory that they leave.
            pooling_models = await load_pooling_models(
                catalog, settings, started, is_generating=lambda: bool(self._open)
            )
            if self.can_generate:
                await self._start_language_model(runner)
                started.push_async_callback(self._runner.stop)
                self._runners["generate"] = self._runner
            for task, model in pooling_models.items():
                self._runners[task] = model.runner
            self.adapter_hosts = AdapterHosts({t: self._runners[t] for t in catalog.models})
            self.adapters = layout.make_registry(
                settings, self.adapter_hosts, self._check_adapter_tokenizer
            )
            await self.adapters.start()
            self._started = started.pop_all()
        self.pooling = Pooling(
            settings,
            catalog,
            pooling_models,
            adapters=self.adapters,
            adapter_hosts=self.adapter_hosts,
            admission=self._admission,
            accounts=self.accounts,
            metrics=self.metrics,
        )
        self._serving = True

    async def stop(self) -> None:
        self._serving = False
        tasks = list(self._open.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._grammars.close()
        await self.adapters.stop()
        await self._started.aclose()

    @property
    def can_generate(self) -> bool:
        """False if `MODEL` is an embedding or rerank model."""
        return "generate" in self.catalog.models

    def context_length(self, task: ModelTask) -> int:
        """The most tokens that the task's model takes."""
        if task == "generate":
            return self.info.context_length
        return self.pooling.models[task].codec.max_tokens

    def status(self) -> RunnerStatus:
        """Combine all the models' statuses. A pooling request counts as one sequence."""
        statuses = {task: runner.status() for task, runner in self._runners.items()}
        language = statuses.get("generate", RunnerStatus(ready=True, alive=True))
        return RunnerStatus(
            ready=self._serving and all(status.ready for status in statuses.values()),
            alive=all(status.alive for status in statuses.values()),
            running=language.running + (self.pooling.num_open if self._serving else 0),
            waiting=language.waiting + self._admission.places.num_waiting,
            kv_usage=language.kv_usage,
        )

    def render_metrics(self, caller: Caller) -> str:
        """Return Prometheus' text format, naming only the adapters that the caller may use."""
        running: set[str] = set()
        waiting: set[str] = set()
        for generation in self._open:
            if (name := generation.adapter_name) and caller.may_use(name):
                (running if generation.num_running else waiting).add(name)
        running.update(filter(caller.may_use, self.pooling.adapters_in_use()))
        max_per_batch = self.info.adapters_per_batch if self.can_generate else None
        activity = AdapterActivity(running, waiting, max_per_batch or self.settings.max_num_seqs)
        return self.metrics.render(self.status(), self.adapters, activity, self.keys)

    async def adapter_entries(self, caller: Caller) -> list["Entry"]:
        """The adapters that exist for this caller."""
        return [entry for entry in await self.adapters.entries() if caller.may_use(entry.name)]

    async def codec_for(
        self, adapter: str | None, caller: Caller = ANYONE, user: str | None = None
    ) -> Codec:
        async with self._pin_adapter(adapter, caller, user) as (codec, _, _):
            return codec

    async def stream(
        self, request: Request, budget: LogprobBudget | None = None
    ) -> AsyncGenerator[Event, None]:
        """Run a request, and yield its events. Closing the stream cancels the work.

        Any error that can be known beforehand is raised before `Start`.
        """
        generation = Generation(request, self._admission.places, self.metrics, self.accounts)
        budget = budget or LogprobBudget(self.settings, is_whole=False)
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

    async def _start_language_model(self, runner: Runner | None) -> None:
        settings, folder = self.settings, self.folder
        draft_folder = None
        if settings.draft_model:
            draft_folder = await asyncio.to_thread(model_folder, settings.draft_model, DRAFT_MODEL)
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
        self.images = ImageLoader(self._runner, self.info, settings)
        self.reads_images = self.info.why_no_images is None

    async def _serve(self, request: Request, generation: Generation, budget: LogprobBudget) -> None:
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
        self, request: Request, generation: Generation, budget: LogprobBudget
    ) -> None:
        self.catalog.model_for("generate")
        check_limits(request, self.settings)
        if not self.status().ready:
            raise UnavailableError("the model is not ready")
        bucket = self.accounts.token_bucket(request.caller)
        bucket.check(request.id, 0)
        # With no `user`, the prompts of one list still stay on one version, as they share an id.
        pinning = self._pin_adapter(request.adapter, request.caller, request.user or request.id)
        async with (
            self._admission.admit(request) as ticket,
            pinning as (codec, info, used),
            self.images.load(request) as (request, left_out),
        ):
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
                Choice(i, job_of_choice(job, i), reply, self._runner, limit, can_resume(job, info))
                for i, reply in enumerate(replies)
            ]
            bucket.check(request.id, len(prompt.ids))
            self.metrics.num_images += len(prompt.images)
            adapter = request.adapter
            start = Start(
                generation.id,
                self.model_name,
                dict(adapter) if isinstance(adapter, Mapping) else adapter,
                prompt.ids,
                [*left_out, *prompt.ignored, *ignored],
                adapter_digest=digest,
                adapter_version=used.version if used else None,
            )
            await generation.run(start, used.name if used else None, ticket, choices)

    def _with_caller(self, job: Job, request: Request) -> Job:
        caller = request.caller
        job = replace(job, cache_salt=request.cache_key_salt)
        return replace(job, caller=caller.id, weight=caller.weight) if self.keys else job

    def _lacks_memory(self) -> bool:
        """Guess whether KV pages have run out. A job in the runner has no other cause to wait."""
        status = self._runner.status()
        return status.waiting > 0 and status.kv_usage > 0.5

    def _close(self, generation: Generation) -> None:
        if self._open.pop(generation).cancelled():  # by `stop`, if anyone still reads
            generation.outbox.put_nowait(UnavailableError("the service is stopping"))

    @asynccontextmanager
    async def _pin_adapter(
        self, adapter: str | Mapping[str, float] | None, caller: Caller, user: str | None = None
    ) -> AsyncIterator[tuple[Codec, ModelInfo, "PinnedAdapter | None"]]:
        """Pin an adapter, and give its tokenizer and its vocabulary size with it."""
        self.catalog.model_for("generate", adapter if isinstance(adapter, str) else None)
        if adapter is None:
            yield self.codec, self.info, None
            return
        if not isinstance(adapter, str) and not self.info.runs_blends:
            raise UnsupportedError("a blend of adapters needs the pytorch backend", param="adapter")
        async with self.adapters.use(adapter, user, caller.may_use) as used:
            self.adapter_hosts.check_fits(used.digest, "generate", adapter)
            codec = self.codec
            if used.tokenizer_files:
                codec = await self._adapter_codec(used.tokenizer_digest, used.tokenizer_files)
            yield codec, replace(self.info, vocab_size=used.vocab_size), used

    async def _check_adapter_tokenizer(self, digest: str, files: Mapping[str, bytes]) -> None:
        """Refuse files that the language model could not read. The other models never do."""
        if self.can_generate:
            await self._adapter_codec(digest, files)

    async def _adapter_codec(self, digest: str, files: Mapping[str, bytes]) -> Codec:
        """Trainers copy one tokenizer into every adapter's folder, so codecs are shared."""
        codecs = self._adapter_codecs
        if digest not in codecs:
            codecs[digest] = asyncio.ensure_future(asyncio.to_thread(self.codec.for_adapter, files))
            if len(codecs) > MAX_ADAPTER_CODECS:
                codecs.popitem(last=False)
        codecs.move_to_end(digest)
        return await asyncio.shield(codecs[digest])
