"""The life of a request for embeddings or scores: admit, encode, run, count.

It takes one place in the queue that generation uses, and spends the same tenant's tokens. It takes
no place in the language model's runner, so neither kind of work waits for the other to end.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenline.catalog import Catalog
from tokenline.engine.accounts import Accounts
from tokenline.engine.adapter_hosts import AdapterHosts
from tokenline.engine.admission import Admission
from tokenline.engine.offload import offload, offload_unless_tiny
from tokenline.engine.pooling_model import PoolingModel
from tokenline.engine.shares import Ticket
from tokenline.errors import NotFoundError, TokenlineError, UnavailableError, shown
from tokenline.metrics import Metrics
from tokenline.pooling_contract import PoolingJob, Task, Vector
from tokenline.pooling_request import PoolingRequest, PoolingResult
from tokenline.settings import Settings

if TYPE_CHECKING:
    from adapters.registry import AdapterRegistry
    from adapters.resolver import PinnedAdapter

# A large request goes to the runner in slices, so one that is cancelled pays only for what ran.
# The first is short, because the request counts as waiting until that one has run.
FIRST_SLICE_TOKENS = 2048
SLICE_TOKENS = 16384
logger = logging.getLogger("tokenline")


@dataclass(eq=False)
class _Progress:
    """How far one request has come."""

    began: float
    adapter: "PinnedAdapter | None" = None
    num_inputs: int = 0
    num_tokens: int = 0


class Pooling:
    """Serves the requests of the embedding model and of the rerank model."""

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        models: Mapping[Task, PoolingModel],
        *,
        adapters: "AdapterRegistry",
        adapter_hosts: AdapterHosts,
        admission: Admission,
        accounts: Accounts,
        metrics: Metrics,
    ) -> None:
        self.models = models
        self._settings = settings
        self._catalog = catalog
        self._adapters = adapters
        self._adapter_hosts = adapter_hosts
        self._admission = admission
        self._accounts = accounts
        self._metrics = metrics
        self._open: set[_Progress] = set()

    @property
    def num_open(self) -> int:
        return len(self._open)

    def adapters_in_use(self) -> set[str]:
        return {each.adapter.name for each in self._open if each.adapter and each.adapter.name}

    async def run(self, request: PoolingRequest) -> PoolingResult:
        """Cancelling the call drops the inputs that have not run."""
        progress = _Progress(began=time.monotonic())
        self._open.add(progress)
        outcome = "cancelled"
        try:
            result = await self._run(request, progress)
            outcome = "done"
            self._metrics.pooling_seconds.observe(time.monotonic() - progress.began)
            return result
        except Exception as error:
            outcome = error.code if isinstance(error, TokenlineError) else TokenlineError.code
            raise
        finally:
            self._open.remove(progress)
            _log(request, progress, outcome)

    async def _run(self, request: PoolingRequest, progress: _Progress) -> PoolingResult:
        served = self._catalog.model_for(request.task, request.model)
        model = self.models[request.task]
        param = request.inputs_param
        self._settings.check("max_inputs", len(request.inputs), f"the length of {param}", param)
        if not model.runner.status().ready:
            raise UnavailableError("the model is not ready")
        self._accounts.token_bucket(request.caller).check(request.id, 0)
        async with self._admission.admit(request) as ticket, AsyncExitStack() as stack:
            if request.model and request.model not in served.names:
                progress.adapter = await self._pin_adapter(request, request.model, stack)
            digest = progress.adapter.digest if progress.adapter else None
            jobs = await offload(
                _work_bytes(request),
                lambda: model.make_jobs(request, adapter=digest, share_id=ticket.share.id),
            )
            vectors = await self._run_jobs(request, jobs, ticket, progress)
        # numpy gets through a number in far less time than Python needs for a byte of JSON.
        work_bytes = len(vectors) * len(vectors[0]) // 16
        outputs = await offload_unless_tiny(work_bytes, lambda: model.finish(request, vectors))
        return PoolingResult(
            model=request.model or served.name,
            outputs=outputs,
            prompt_tokens=progress.num_tokens,
            adapter_digest=digest,
        )

    async def _pin_adapter(
        self, request: PoolingRequest, name: str, stack: AsyncExitStack
    ) -> "PinnedAdapter":
        using = self._adapters.use(name, request.user or request.id, request.caller.may_use)
        try:
            used = await stack.enter_async_context(using)
        except NotFoundError:
            own_name = shown(self._catalog.model_for(request.task).name)
            message = f"model {shown(name)} is neither {own_name} nor one of its adapters"
            raise NotFoundError(message, param="model") from None
        self._adapter_hosts.check_fits(used.digest, request.task, name)
        return used

    async def _run_jobs(
        self, request: PoolingRequest, jobs: list[PoolingJob], ticket: Ticket, progress: _Progress
    ) -> list[Vector]:
        runner = self.models[request.task].runner
        bucket = self._accounts.token_bucket(request.caller)
        num_unsent = _count_tokens(jobs)
        bucket.check(request.id, num_unsent)
        bucket.spend(num_unsent)
        vectors: list[Vector] = []
        try:
            for some_jobs in _slices(jobs):
                num_unsent -= _count_tokens(some_jobs)
                vectors += await runner.pool(some_jobs)
                ticket.begin()
                self._count(request, some_jobs, progress)
        finally:
            bucket.spend(-num_unsent)
        return vectors

    def _count(self, request: PoolingRequest, jobs: list[PoolingJob], progress: _Progress) -> None:
        num_tokens = _count_tokens(jobs)
        adapter_name = progress.adapter.name if progress.adapter else None
        totals = self._accounts.totals_for(request.caller, adapter_name)
        totals.requests += progress.num_inputs == 0
        totals.prompt_tokens += num_tokens
        self._metrics.tokens["prompt"] += num_tokens
        self._metrics.pooled_inputs[request.task] += len(jobs)
        progress.num_inputs += len(jobs)
        progress.num_tokens += num_tokens


def _work_bytes(request: PoolingRequest) -> int:
    """The query and the instruction are in the body once, and in the work for each input."""
    repeated = len(request.query or "") + len(request.instruction or "")
    return request.size_bytes + repeated * len(request.inputs)


def _count_tokens(jobs: Sequence[PoolingJob]) -> int:
    return sum(len(job.token_ids) for job in jobs)


def _slices(jobs: list[PoolingJob]) -> Iterator[list[PoolingJob]]:
    start = num_tokens = 0
    limit = FIRST_SLICE_TOKENS
    for end, job in enumerate(jobs, 1):
        num_tokens += len(job.token_ids)
        if num_tokens >= limit or end == len(jobs):
            yield jobs[start:end]
            start, num_tokens, limit = end, 0, SLICE_TOKENS


def _log(request: PoolingRequest, progress: _Progress, outcome: str) -> None:
    adapter = "None"
    if used := progress.adapter:
        adapter = f"{shown(request.model)} digest={used.digest}"
        adapter += f" version={used.version}" if used.version else ""
    logger.info(
        "%s %s adapter=%s inputs=%d prompt_tokens=%d seconds=%.2f",
        request.id,
        outcome,
        adapter,
        progress.num_inputs,
        progress.num_tokens,
        time.monotonic() - progress.began,
    )
