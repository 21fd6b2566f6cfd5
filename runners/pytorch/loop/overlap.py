"""Steps that overlap, for a model that samples on its device.

A step is launched before the one before it is collected, and takes its tokens from the device. So
the device works while the host plans, follows grammars and hands out results. A task that turns
out to have ended has had one row too many, which nobody reads.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

from tokenline.contract import Sampling

from ..model import CacheMemory, Draw, Model, Pick, Picks, SamplingModel, Span
from .batcher import Batcher, Outcome, count_computed, read_rows, sampling_error
from .caches import Caches
from .draft_model import DraftModel
from .grammar_masks import prepare_mask
from .policy import Policy
from .scheduler import Plan
from .task import Task

_GREEDY = Sampling(temperature=0)


@dataclasses.dataclass
class _Launched:
    plan: Plan
    picks: Picks
    _rows: Sequence[Pick] | None = None

    def collect(self) -> Sequence[Pick]:
        if self._rows is None:
            self._rows = self.picks.collect()
        return self._rows


class OverlappedBatcher(Batcher):
    """A `Batcher` whose `run` launches a plan, and returns the outcomes of the one before."""

    model: SamplingModel
    _launched: _Launched | None = None

    @property
    def is_busy(self) -> bool:
        return self._launched is not None

    def unload_adapter(self, digest: str) -> None:
        if self._launched:  # that step may still use the adapter
            with contextlib.suppress(Exception):  # the next `run` meets the failure again
                self._launched.collect()
        super().unload_adapter(digest)

    def _step(self, plan: Plan) -> list[Outcome]:
        last, outcomes = self._launched, []
        # The next plan would depend on how a draft fares, or on how much of a prompt is scored.
        must_wait = any(task.draft or task.is_scoring for task, _ in plan)
        try:
            if plan:
                self._copy_states()
                last_ids = last.picks.ids if last else None
                logits = self.model.launch([span for _, span in plan], last_ids)
            outcomes += self._collect()
            count_computed(plan)
            self._end_finished(outcomes)
            if plan:
                draws = self._draws(plan, outcomes)
                self._launched = _Launched(plan, self.model.sample(logits, draws))
                if must_wait or self.drafter.limit(len(self.scheduler.running)):
                    outcomes += self._end_finished(self._collect())
        except Exception:
            outcomes += self._fail_all([*(last.plan if last else ()), *plan])
        return outcomes

    def _collect(self) -> list[Outcome]:
        launched, self._launched = self._launched, None
        if launched is None:
            return []
        for task, _ in launched.plan:
            task.last_row = None
        return read_rows(launched.plan, launched.collect())

    def _draws(self, plan: Plan, outcomes: list[Outcome]) -> list[Draw]:
        """A draw for each row. A task whose grammar fails ends, and joins `outcomes`."""
        draws: list[Draw] = []
        for task, span in plan:
            own: list[Draw] = []
            if span.num_logits and task.state != "ended":
                try:
                    own = _draws_for(task, span)
                except BaseException as error:  # a panic in llguidance is no Exception
                    outcomes += self._end_finished([(task, sampling_error(error))])
            if own and not task.num_pending:
                task.last_row = len(draws) + len(own) - 1
            draws += own or [_reporting(task, 0, None)] * span.num_logits
        return draws

    def _fail_all(self, plan: Plan) -> list[Outcome]:
        """A device reports a failure late, so nothing that is in its memory can be trusted."""
        self._launched = None
        tasks = dict.fromkeys([*(task for task, _ in plan), *self.scheduler.running])
        failed = [task for task in tasks if task.state != "ended"]
        for task in failed:
            self.scheduler.end(task, has_failed=True)
        self.scheduler.caches.forget_all()
        return self._failed(failed)


def make_batcher(
    model: Model,
    memory: CacheMemory,
    caches: Caches,
    policy: Policy,
    draft_model: DraftModel | None = None,
) -> Batcher:
    kind = OverlappedBatcher if isinstance(model, SamplingModel) else Batcher
    return kind(model, memory, caches, policy, draft_model)


def _draws_for(task: Task, span: Span) -> list[Draw]:
    prepare_mask(task)
    if not task.is_scoring:
        return [task.sampler.draw(task.id, task.token_ids, i) for i in range(span.num_logits)]
    tokens, num_top = task.unscored_ids[: span.num_logits], task.job.sampling.prompt_logprobs
    draws = [_reporting(task, token, num_top) for token in tokens]
    draws += [_reporting(task, 0, None)] * (span.num_logits - len(draws))
    if not task.num_pending:
        draws[-1] = task.sampler.draw(task.id, task.token_ids)
    return draws


def _reporting(task: Task, token: int, num_top: int | None) -> Draw:
    """A draw that picks nothing. It scores a prompt's token, or fills a row that nobody reads."""
    return Draw(
        sequence_id=task.id,
        options=_GREEDY,
        vocab_size=task.sampler.vocab_size,
        seed=0,
        index=0,
        token_ids=(),
        prompt_length=0,
        num_top=num_top,
        given=token,
    )
