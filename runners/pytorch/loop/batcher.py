"""One step of continuous batching: plan, run the model, and turn its logits into `Step`s.

No threads and no I/O. Each task that is not cancelled ends with exactly one last outcome: a step
with a finish reason, or an error. By then it holds no pages.
"""

import logging
from collections.abc import Sequence
from typing import Any, Literal

import torch

from tokenline.contract import Step
from tokenline.errors import TokenlineError

from ..model import CacheMemory, Model, Span
from ..sampling import Row, fetch_rows
from .caches import Caches
from .scheduler import Plan, Policy, Scheduler
from .task import Task

Outcome = tuple[Task, Step | TokenlineError]
logger = logging.getLogger("tokenline")


class Batcher:
    """Runs its scheduler's plans on a model, which must be attached to `memory`."""

    def __init__(self, model: Model, memory: CacheMemory, caches: Caches, policy: Policy) -> None:
        self.model = model
        self.scheduler = Scheduler(caches, policy, model.release)
        # On a CPU, a copy by torch would wake its threads, to spin beside the kernels' own.
        self._states: Any = memory.states.numpy() if memory.states.is_cpu else memory.states

    def run(self, plan: Plan) -> list[Outcome]:
        """Run the scheduler's latest plan."""
        try:
            rows = self._forward(plan)
        except Exception:
            logger.exception("A model step failed, and its %d sequences with it.", len(plan))
            if self.model.device.type == "cuda":
                torch.cuda.synchronize(self.model.device)  # raises if the device is lost for good
            self.scheduler.abandon()
            return [(task, TokenlineError("The model failed during a step.")) for task, _ in plan]

        outcomes: list[Outcome] = []
        first = 0
        for task, span in plan:
            outcome: Step | TokenlineError | None
            try:
                outcome = _advance(task, span, rows[first : first + span.num_logits])
            except TokenlineError as error:
                outcome = error.with_traceback(None)  # which would keep the logits alive
            except BaseException:  # a panic in llguidance is no Exception
                logger.exception("Sampling failed for one sequence.")
                outcome = TokenlineError("Sampling failed for this request.")
            first += span.num_logits
            if outcome is not None:
                outcomes.append((task, outcome))
                if is_last(outcome):
                    self.scheduler.end(task)
        return outcomes

    def _forward(self, plan: Plan) -> list[Row]:
        for source, target in self.scheduler.caches.pop_copies():
            self._states[target] = self._states[source]
        logits = self.model.forward([span for _, span in plan])  # [rows, vocab]
        if logits.is_cpu:
            return list(logits.numpy())
        only_best = [
            task.sampler.needs_only_best for task, span in plan for _ in range(span.num_logits)
        ]
        return fetch_rows(logits, only_best)


def is_last(outcome: Step | TokenlineError) -> bool:
    return not isinstance(outcome, Step) or outcome.finish_reason is not None


def _advance(task: Task, span: Span, rows: Sequence[Row]) -> Step | None:
    """Record that a span has run. There is a step once the whole prompt has."""
    num_known = min(len(span.token_ids), task.num_pending)
    draft = span.token_ids[num_known:]
    task.num_computed += num_known
    if task.is_scoring:
        rows = _score_prompt(task, rows)
    if task.num_pending:
        return None

    is_first = len(task.token_ids) == task.prompt_length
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
    if draft:
        task.lookup.report(len(draft), num_accepted)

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
    """Use the rows that predict prompt tokens, and return the rest."""
    scored, num_top = task.prompt_logprobs, task.job.sampling.prompt_logprobs
    assert scored is not None and num_top is not None
    tokens = task.token_ids[len(scored) : len(scored) + len(rows)]
    scored += [task.sampler.logprobs(rows[i], token, num_top) for i, token in enumerate(tokens)]
    return rows[len(tokens) :]
