"""Chooses which tasks get a draft in a step, how long it may be, and where it comes from."""

import logging
from collections.abc import Sequence

from ..model import Span
from .caches import Caches
from .draft_model import DraftModel
from .policy import Policy
from .prompt_lookup import Draft
from .task import Task

logger = logging.getLogger("tokenline")


class Drafter:
    """Asks prompt lookup first, as that costs nothing, and then the draft model, if any."""

    def __init__(self, caches: Caches, policy: Policy, model: DraftModel | None) -> None:
        self._caches = caches
        self._policy = policy
        self._model = model

    def limit(self, num_running: int) -> int:
        """The longest draft in a batch of that size."""
        policy = self._policy
        if not (policy.speculative_tokens and policy.paged and num_running) or self._caches.states:
            return 0
        rows_each = max(policy.cheap_rows, policy.speculative_tokens + 1) // num_running
        return max(0, min(policy.speculative_tokens, rows_each - 1))

    def propose(self, decoding: Sequence[Task], num_running: int) -> dict[Task, Draft]:
        """Drafts use spare pages only: they never cause a preemption."""
        if not (longest := self.limit(num_running)):
            return {}
        drafts: dict[Task, Draft] = {}
        limits: dict[Task, int] = {}  # of those that are left to the model
        for task in decoding:
            if (limit := min(longest, self._room(task))) <= 0:
                continue
            # A short match is right less often than a draft model.
            if found := task.lookup.propose(limit, long_match_only=self._model is not None):
                drafts[task] = Draft(found, task.lookup.report)
                limit = len(found)
            elif self._model:
                limits[task] = limit
            else:
                continue
            self._caches.grow(task, len(task.token_ids) + limit)
        if self._model and limits:
            try:
                drafts |= self._model.propose(limits, len(decoding))
            except Exception:
                logger.exception("The draft model failed, and is off from now on.")
                self._model = None
        return drafts

    def observe(self, spans: Sequence[Span], seconds: float) -> None:
        """Take note of how long a step of the model took."""
        if not (self._model and self.limit(len(spans))):
            return
        if all(span.num_logits == len(span.token_ids) and span.start for span in spans):
            self._model.observe(sum(span.num_logits for span in spans), seconds)

    def release(self, task: Task) -> None:
        if self._model:
            self._model.release(task)

    def _room(self, task: Task) -> int:
        """How many drafted tokens the task can take."""
        if task.last_row is not None:
            return 0
        if task.is_scoring or (self._policy.samples_on_device and task.sampler.has_history):
            return 0
        room, switch = self._caches.room(task), self._caches.spec.rope_switch
        if switch and not task.is_long:
            room = min(room, switch)
        return min(room - len(task.token_ids), task.tokens_left - 1)
