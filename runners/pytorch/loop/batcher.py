"""One step of continuous batching: run a plan on the model, and turn its logits into `Step`s.

No threads and no I/O. Each task that is not cancelled ends with exactly one last outcome: a step
with a finish reason, or an error. By then it holds no pages.
"""

import logging
import time
from collections.abc import Sequence
from typing import Any, Literal

import torch

from tokenline.contract import Step
from tokenline.errors import TokenlineError

from ..model import CacheMemory, Model
from ..sampling import Row, fetch_rows
from .caches import Caches
from .draft_model import DraftModel
from .drafting import Drafter
from .policy import Policy
from .scheduler import Plan, Scheduler
from .task import Task

Outcome = tuple[Task, Step | TokenlineError]
logger = logging.getLogger("tokenline")


class Batcher:
    """Runs its scheduler's plans on a model, which must be attached to `memory`."""

    def __init__(
        self,
        model: Model,
        memory: CacheMemory,
        caches: Caches,
        policy: Policy,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.model = model
        self.drafter = Drafter(caches, policy, draft_model)
        self.scheduler = Scheduler(caches, policy, self.drafter, model.release)
        # On a CPU, a copy by torch would wake its threads, to spin beside the kernels' own.
        self._states: Any = memory.states.numpy() if memory.states.is_cpu else memory.states

    @property
    def is_busy(self) -> bool:
        """Outcomes are still to come, so `run` must be called even with an empty plan."""
        return False

    def run(self, plan: Plan) -> list[Outcome]:
        """Run the scheduler's latest plan."""
        began = time.perf_counter()
        outcomes = self._step(plan)
        self.drafter.observe([span for _, span in plan], time.perf_counter() - began)
        return outcomes

    def unload_adapter(self, digest: str) -> None:
        self.model.unload_adapter(digest)

    def _step(self, plan: Plan) -> list[Outcome]:
        try:
            self._copy_states()
            rows = self._forward(plan)
        except Exception:
            self.scheduler.abandon()
            return self._failed([task for task, _ in plan])
        count_computed(plan)
        return self._end_finished(read_rows(plan, rows))

    def _copy_states(self) -> None:
        for source, target in self.scheduler.caches.pop_copies():
            self._states[target] = self._states[source]

    def _forward(self, plan: Plan) -> list[Row]:
        logits = self.model.forward([span for _, span in plan])  # [rows, vocab]
        if logits.is_cpu:
            return list(logits.numpy())
        only_best = [
            task.sampler.needs_only_best for task, span in plan for _ in range(span.num_logits)
        ]
        return fetch_rows(logits, only_best)

    def _failed(self, tasks: Sequence[Task]) -> list[Outcome]:
        logger.exception("A model step failed, and its %d sequences with it.", len(tasks))
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)  # raises if the device is lost for good
        return [(task, TokenlineError("The model failed during a step.")) for task in tasks]

    def _end_finished(self, outcomes: list[Outcome]) -> list[Outcome]:
        for task, outcome in outcomes:
            if is_last(outcome):
                self.scheduler.end(task, has_failed=not isinstance(outcome, Step))
        return outcomes


def is_last(outcome: Step | TokenlineError) -> bool:
    """Whether its task ends with this outcome."""
    return not isinstance(outcome, Step) or outcome.finish_reason is not None


def count_computed(plan: Plan) -> None:
    """Count each span's tokens as run, except its draft, which is still to be verified."""
    for task, span in plan:
        task.num_computed += len(span.token_ids) - len(task.draft.token_ids if task.draft else ())


def read_rows(plan: Plan, rows: Sequence[Row]) -> list[Outcome]:
    """Give each task its rows. One whose sampling fails gets an error, and the others go on."""
    outcomes: list[Outcome] = []
    end = 0
    for task, span in plan:
        end += span.num_logits
        if not span.num_logits or task.state == "ended":
            continue
        try:
            if step := _advance(task, rows[end - span.num_logits : end]):
                outcomes.append((task, step))
        except BaseException as error:  # a panic in llguidance is no Exception
            outcomes.append((task, sampling_error(error)))
    return outcomes


def sampling_error(error: BaseException) -> TokenlineError:
    if isinstance(error, TokenlineError):
        return error.with_traceback(None)  # which would keep the logits alive
    logger.error("Sampling failed for one sequence.", exc_info=error)
    return TokenlineError("Sampling failed for this request.")


def _advance(task: Task, rows: Sequence[Row]) -> Step | None:
    """Pick the task's next tokens. There is a step once the whole prompt has run."""
    if task.is_scoring:
        rows = _score_prompt(task, rows)
    if not rows:
        return None

    is_first = len(task.token_ids) == task.prompt_length + len(task.job.output_ids)
    draft = task.draft.token_ids if task.draft else ()
    num_top = task.job.sampling.logprobs
    picked: list[int] = []
    finish_reason: Literal["stop", "length"] | None = None
    num_accepted = 0
    for row in rows[: task.tokens_left]:
        picked.append(token := task.sampler.pick(row))
        if task.sampler.ends_with(token):
            finish_reason = "stop"
            break
        if num_accepted == len(draft) or token != draft[num_accepted]:
            break
        num_accepted += 1
    task.token_ids += picked
    task.num_computed += num_accepted
    if task.draft:
        task.draft.report(len(draft), num_accepted)

    logprobs = None
    if num_top is not None:
        logprobs = [task.sampler.logprobs(rows[i], id_, num_top) for i, id_ in enumerate(picked)]
    return Step(
        picked,
        finish_reason or (None if task.tokens_left else "length"),
        logprobs,
        cached_tokens=(task.cached_tokens or 0) if is_first else 0,
        prompt_logprobs=task.prompt_logprobs if is_first else None,
    )


def _score_prompt(task: Task, rows: Sequence[Row]) -> Sequence[Row]:
    """Use the rows that predict prompt tokens, and return the one after all tokens, if any."""
    scored, num_top = task.prompt_logprobs, task.job.sampling.prompt_logprobs
    assert scored is not None and num_top is not None
    tokens = task.unscored_ids[: len(rows)]
    scored += [task.sampler.logprobs(rows[i], token, num_top) for i, token in enumerate(tokens)]
    return [] if task.num_pending else rows[-1:]
