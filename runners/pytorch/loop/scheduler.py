"""Decides what each step runs, from ids and counts alone.

- Every task that is decoding gets a row in every step. Prompts share a budget of work beside them,
  so a long prompt is prefilled in chunks, and no stream waits long for a step.
- Tasks start in order of arrival, and only when there is room for all to go on for a while. If
  pages run out anyway, the youngest gives up its own, and is first to start again.
- A page is cached as soon as it is planned, so tasks that start together compute a shared prefix
  once. Each plan must therefore run, or be given to `abandon`. A recurrent state can be shared
  only after the step that computes it, so there the later tasks wait for its snapshot.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..grammar import MASK_SECONDS_PER_STEP, with_masks_ready
from ..model import Span
from .caches import Caches, Hit
from .task import Task

# Work is counted in tokens at position 0. Attention about doubles a token's cost by this position.
ATTENTION_TOKENS = 2048
SCORING_WORK = 3  # extra for a token that needs logits; it also bounds the logits of one step
SMALLEST_CHUNK = 16

Plan = list[tuple[Task, Span]]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits within which steps are planned."""

    max_running: int
    paged: bool = True
    whole_prompts: bool = False  # an encoder cannot read in chunks
    work_beside_streams: int = 384  # a 4,000-token prompt takes 20 steps
    work_alone: int = 1024
    headroom_tokens: int = 128  # output that each task must have room for before another starts
    mask_seconds: float = MASK_SECONDS_PER_STEP  # past this, tasks with grammars sit a step out
    speculative_tokens: int = 0
    cheap_rows: int = 16  # drafts fill a step only up to here: more rows cost what they save


class Scheduler:
    """Queues, starts and preempts tasks, and plans a span for each that runs in a step."""

    def __init__(self, caches: Caches, policy: Policy, on_release: Callable[[int], None]) -> None:
        self.caches = caches
        self.policy = policy
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.running: list[Task] = []  # oldest first
        self._on_release = on_release
        self._plan: Plan = []

    def add(self, task: Task) -> None:
        if self._has_outgrown_rope(task):
            task.become_long()
        self.waiting[task] = None

    def end(self, task: Task, *, is_sound: bool = True) -> None:
        """Take a task out, whatever its state."""
        if task.state == "running":
            self._evict(task, is_sound=is_sound)
        self.waiting.pop(task, None)
        task.state = "ended"

    def schedule(self) -> Plan:
        """The next step. It is empty only when there are no tasks."""
        self._plan = []
        self.caches.begin_step(self.running)
        if self.caches.spec.rope_switch:
            self._restart_outgrown()
        self._grow_running()
        decoding = [task for task in self.running if task.num_pending == 1]
        decoding = with_masks_ready(decoding, self.policy.mask_seconds)
        prefilling = [task for task in self.running if task.num_pending > 1]
        draft_limit = self._draft_limit()
        for task in decoding:
            self._run(task, 1, self._draft(task, draft_limit) if draft_limit else ())

        work: float = self.policy.work_beside_streams if decoding else self.policy.work_alone
        for task in prefilling:
            if self._chunk(task, task.num_computed, work) < task.num_pending:
                # Short prompts need not wait for the end of a long one.
                work = work / 2 + self._admit(work / 2, whole_only=True)
            work -= self._prefill(task, work)
        self._admit(work, whole_only=False)
        return self._plan

    def abandon(self) -> None:
        """The last plan failed: end its tasks, and trust no page that it was to fill."""
        self.caches.break_promises()
        for task, _ in self._plan:
            self.end(task, is_sound=False)

    def _has_outgrown_rope(self, task: Task) -> bool:
        switch = self.caches.spec.rope_switch
        return switch is not None and not task.is_long and len(task.token_ids) > switch

    def _restart_outgrown(self) -> None:
        """LongRoPE changes every position's rotation at a length, and so all that was cached."""
        for task in reversed(list(filter(self._has_outgrown_rope, self.running))):
            self._preempt(task)
            task.become_long()

    def _grow_running(self) -> None:
        """Give each task a page for its next token, at the cost of the youngest tasks."""
        for task in self.running:  # preemption shortens the list from its end
            while task.state == "running" and not self.caches.grow(task, task.num_computed + 1):
                self._preempt(self.running[-1])

    def _preempt(self, task: Task) -> None:
        self._evict(task)
        task.state = "waiting"
        self.waiting[task] = None
        self.waiting.move_to_end(task, last=False)

    def _evict(self, task: Task, *, is_sound: bool = True) -> None:
        self.running.remove(task)
        self.caches.release(task, is_sound=is_sound)
        self._on_release(task.id)

    def _admit(self, work: float, *, whole_only: bool) -> float:
        """Start waiting tasks while they fit, and return the work that is left."""
        if not self.waiting:
            return work
        pages, headroom = self.caches.pages, self.policy.headroom_tokens
        reserved = sum(
            max(0, task.pages_wanted(headroom) - len(task.pages)) for task in self.running
        )
        while self.waiting and len(self.running) < self.policy.max_running:
            if self._plan and work < SMALLEST_CHUNK:
                break
            task = next(iter(self.waiting))
            hit = self.caches.find(task)
            if whole_only and hit.start + self._chunk(task, hit.start, work) < len(task.token_ids):
                break
            needed = task.pages_wanted(headroom) - sum(page in pages.holders for page in hit.pages)
            if self.running and reserved + needed > pages.num_available:
                break
            if self.caches.must_wait(task, hit, self.running, headroom):
                break
            self._start(task, hit)
            reserved += task.pages_wanted(headroom) - len(task.pages)
            work -= self._prefill(task, work)
        return max(work, 0)

    def _start(self, task: Task, hit: Hit) -> None:
        self.caches.start(task, hit)
        if task.cached_tokens is None:
            task.cached_tokens = task.num_computed
        del self.waiting[task]
        self.running.append(task)
        task.state = "running"

    def _chunk(self, task: Task, start: int, work: float) -> int:
        """How many of a task's tokens, from `start`, that much work pays for."""
        num_left = len(task.token_ids) - start
        if self.policy.whole_prompts:
            return num_left
        at_most = min(num_left, work / _work_per_token(task, start))
        size = int(work / _work_per_token(task, start + at_most / 2))
        return min(num_left, max(size, SMALLEST_CHUNK))

    def _prefill(self, task: Task, work: float) -> float:
        """Plan a chunk of a prompt, and return the work that it takes."""
        start = task.num_computed
        end = self.caches.end_of_chunk(task, start + self._chunk(task, start, work), self.waiting)
        size = end - start
        self.caches.grow(task, end)
        self._run(task, size)
        must_stop = end == task.adapter_start or (self.caches.states and end in task.resume_points)
        if size < task.num_pending and not must_stop:
            return work  # all of it, so that only one prompt at a time is half done
        return size * _work_per_token(task, start + size / 2)

    def _draft_limit(self) -> int:
        policy = self.policy
        if not (policy.speculative_tokens and policy.paged and self.running) or self.caches.states:
            return 0
        rows_each = max(policy.cheap_rows, policy.speculative_tokens + 1) // len(self.running)
        return max(0, min(policy.speculative_tokens, rows_each - 1))

    def _draft(self, task: Task, limit: int) -> Sequence[int]:
        """Drafts use spare pages only: they never cause a preemption."""
        room, switch = self.caches.room(task), self.caches.spec.rope_switch
        if switch and not task.is_long:
            room = min(room, switch)
        limit = min(limit, room - len(task.token_ids), task.tokens_left - 1)
        draft = task.lookup.propose(limit) if limit > 0 else []
        self.caches.grow(task, len(task.token_ids) + len(draft))
        return draft

    def _run(self, task: Task, num_tokens: int, draft: Sequence[int] = ()) -> None:
        start = task.num_computed
        end = start + num_tokens
        span = Span(
            sequence_id=task.id,
            token_ids=[*task.token_ids[start:end], *draft],
            start=start,
            pages=task.pages,
            num_logits=max(0, end - task.first_logit) + len(draft),
            adapter=task.adapter if start >= task.adapter_start else None,
            adapter_start=task.adapter_start,
            prompt_length=task.prompt_length,
            window_pages=task.window_pages,
            state=task.state_slot,
            is_long=task.is_long,
        )
        self._plan.append((task, span))
        if self.policy.paged:
            self.caches.offer(task, end)


def _work_per_token(task: Task, position: float) -> float:
    return 1 + position / ATTENTION_TOKENS + SCORING_WORK * task.is_scoring
