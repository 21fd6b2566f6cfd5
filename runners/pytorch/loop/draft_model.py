"""Drafts by a small model, for several tasks at once, and as far as they are likely to pay.

The small model runs without adapters. Its keys and values have a pool of their own, under the same
page ids as the large model's, so sharing, preemption and eviction need no more bookkeeping. It
may fall behind, as under load, and catches up when it is next wanted.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenline.errors import TokenlineError

from ..model import PAGE_TOKENS, Model, Span
from ..sampling import Floats, Sampler
from .draft_costs import Acceptance, StepCost
from .pages import pages_for
from .policy import Policy
from .prompt_lookup import Draft
from .task import Task

CATCH_UP_TOKENS = 256  # in one step, for all tasks together
RECENT_TOKENS = 4  # the first tokens of a lag count in full against this step's saving
PROBE_STEPS = 32  # of no drafting, after which the small model is timed again
PAYBACK_STEPS = 128  # catching up must pay within this many, or before the task must end


@dataclass
class _Progress:
    """What the small model has of one running task."""

    num_computed: int = 0
    num_marked_pages: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)


@dataclass
class _PartialDraft:
    """A draft that the small model is still extending."""

    task: Task
    progress: _Progress
    sampler: Sampler
    limit: int
    catch_up_seconds: float  # this step's part of what it takes to read the tokens so far
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    chance: float = 1.0  # that all of it is accepted
    num_run: int = 0  # of its tokens, by the small model

    def report(self, num_drafted: int, num_accepted: int) -> None:
        self.progress.acceptance.record(self.confidences, num_accepted)
        self.progress.num_computed += min(num_accepted, self.num_run)


class DraftModel:
    """Proposes drafts with a paged model, which has a page for each of the large model's."""

    def __init__(self, model: Model, policy: Policy) -> None:
        self._model = model
        self._longest = min(model.info.context_length, model.cache.rope_switch or 2**31)
        # A device has random numbers of its own, and then the likeliest token is the best guess.
        self._is_greedy = policy.samples_on_device
        self._step_cost = StepCost(policy.cheap_rows / 2)  # of the large model
        self._own_cost = StepCost(policy.cheap_rows / 2)
        self._idle_steps = 0
        self._progress: dict[Task, _Progress] = {}
        self._page_keys: dict[int, bytes] = {}  # what the small model has filled each page with

    def observe(self, num_rows: int, seconds: float) -> None:
        """Take note of a step in which the large model only decoded."""
        self._step_cost.observe(num_rows, seconds)

    def release(self, task: Task) -> None:
        if self._progress.pop(task, None):
            self._model.release(task.id)

    def propose(self, limits: Mapping[Task, int], num_rows: int) -> dict[Task, Draft]:
        """Grow drafts while that raises the tokens per second of a step that has `num_rows`."""
        if not self._step_cost.num_steps:
            return {}
        drafts = [
            self._begin(task, limit) for task, limit in limits.items() if self._can_draft_for(task)
        ]
        row_seconds = self._step_cost.per_row
        seconds, tokens = self._step_cost.seconds(num_rows), float(num_rows)  # both expected
        growing = self._worth_extending(drafts, seconds / tokens)
        self._idle_steps = 0 if growing else self._idle_steps + 1
        if drafts and self._idle_steps >= PROBE_STEPS:  # or one slow spell would end all drafting
            self._idle_steps = 0
            self._own_cost.discount_history()
            self._run(drafts[:1], catch_up_tokens=0)
        while growing:
            seconds += self._own_cost.seconds(len(growing))
            going_on = []
            for draft, logits in self._run(growing, CATCH_UP_TOKENS):
                if self._extend(draft, logits, least_chance=row_seconds * tokens / seconds):
                    seconds, tokens = seconds + row_seconds, tokens + draft.chance
                    if len(draft.token_ids) < draft.limit:
                        going_on.append(draft)
            growing = self._worth_extending(going_on, seconds / tokens)
        return {each.task: Draft(each.token_ids, each.report) for each in drafts if each.token_ids}

    def _can_draft_for(self, task: Task) -> bool:
        return not task.has_slow_mask and len(task.token_ids) < self._longest

    def _skip_filled_pages(self, task: Task) -> int:
        """Pass the pages that were filled for another task, and return where to go on."""
        progress = self._progress.setdefault(task, _Progress())
        first, last = progress.num_computed // PAGE_TOKENS, task.num_computed // PAGE_TOKENS
        for index, key in enumerate(task.page_keys(first, last), first):
            if self._page_keys.get(task.pages[index]) != key:
                break
            progress.num_computed = (index + 1) * PAGE_TOKENS
        return min(progress.num_computed, task.num_computed)

    def _begin(self, task: Task, limit: int) -> _PartialDraft:
        behind = task.num_computed - self._skip_filled_pages(task)
        progress = self._progress[task]
        progress.acceptance.decay()
        limit = min(limit, self._longest - len(task.token_ids))
        rows = min(behind, RECENT_TOKENS) + behind / min(task.tokens_left, PAYBACK_STEPS)
        sampler = task.sampler.fork(is_greedy=self._is_greedy)
        return _PartialDraft(task, progress, sampler, limit, rows * self._own_cost.per_row)

    def _worth_extending(
        self, drafts: Sequence[_PartialDraft], token_seconds: float
    ) -> list[_PartialDraft]:
        """The drafts for which one more step of the small model is likely to save time."""
        savings = [
            draft.chance * draft.progress.acceptance.usual_chance * token_seconds
            - self._step_cost.per_row
            - (0 if draft.token_ids else draft.catch_up_seconds)
            for draft in drafts
        ]
        chosen = [draft for draft, saving in zip(drafts, savings, strict=True) if saving > 0]
        total = sum(saving for saving in savings if saving > 0)
        return chosen if total > self._own_cost.seconds(len(chosen)) else []

    def _extend(self, draft: _PartialDraft, logits: Floats, least_chance: float) -> bool:
        """Add the small model's pick, if it is worth a row of the large one."""
        if (missing := draft.sampler.vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        try:
            token, confidence = draft.sampler.pick_with_confidence(logits)
            if draft.sampler.ends_with(token):
                return False
        except TokenlineError:  # the large model's own row will tell
            return False
        draft.chance *= draft.progress.acceptance.expect(confidence)
        if draft.chance < least_chance:
            return False
        draft.token_ids.append(token)
        draft.confidences.append(confidence)
        return True

    def _run(
        self, drafts: Sequence[_PartialDraft], catch_up_tokens: int
    ) -> list[tuple[_PartialDraft, Floats]]:
        """One step of the small model. A draft that is still behind after it gets no logits."""
        spans, ready = [], []
        for draft in drafts:
            span = self._next_span(draft, catch_up_tokens)
            catch_up_tokens -= len(span.token_ids) - 1
            spans.append(span)
            ready += [draft] * span.num_logits
        began = time.perf_counter()
        logits = self._model.forward(spans).cpu().numpy()
        if (num_rows := sum(len(span.token_ids) for span in spans)) <= 2 * len(spans):
            self._own_cost.observe(num_rows, time.perf_counter() - began)
        return list(zip(ready, logits, strict=True))

    def _next_span(self, draft: _PartialDraft, catch_up_tokens: int) -> Span:
        task, progress = draft.task, draft.progress
        if draft.token_ids:
            start, ids = len(task.token_ids) + draft.num_run, draft.token_ids[-1:]
            draft.num_run += 1
        else:
            start = self._skip_filled_pages(task)
            ids = task.token_ids[start : start + catch_up_tokens + 1]
            progress.num_computed = start + len(ids)
        end = start + len(ids)
        for page in task.pages[start // PAGE_TOKENS : pages_for(end)]:
            self._page_keys.pop(page, None)
        first = min(progress.num_marked_pages, start // PAGE_TOKENS)
        last = progress.num_marked_pages = progress.num_computed // PAGE_TOKENS
        self._page_keys.update(
            zip(task.pages[first:last], task.page_keys(first, last), strict=True)
        )
        # An id that only the large model has, such as an adapter's, is read as id 0.
        known = [token if token < self._model.info.vocab_size else 0 for token in ids]
        num_logits = int(end >= len(task.token_ids))
        return Span(task.id, known, start, task.pages, num_logits, window_pages=task.pages)
