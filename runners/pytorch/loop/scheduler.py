"""Decides what each step runs, from ids and counts alone.

- Every task that is writing gets a row in every step. Prompts share a budget of work beside them,
  so a long prompt is read in chunks, and no stream waits long for a step.
- Tasks start in order of arrival, and only when there is room for all to go on for a while. If
  pages run out anyway, the youngest gives up its own, and is first to start again.
- A page is cached as soon as it is planned, so tasks that start together compute a shared prefix
  once. Each plan must therefore run, or be given to `abandon`.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..model import PAGE_TOKENS, Span
from .pages import PagePool
from .task import Task

# Work is counted in tokens at position 0. Attention about doubles a token's cost by this position.
ATTENTION_TOKENS = 2048
SCORING_WORK = 3  # extra for a token that needs logits; it also bounds the logits of one step
SMALLEST_CHUNK = 16

Plan = list[tuple[Task, Span]]


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_running: int
    paged: bool = True
    whole_prompts: bool = False  # an encoder cannot read in chunks
    work_beside_streams: int = 384  # a 4,000-token prompt takes 20 steps
    work_alone: int = 1024
    headroom_tokens: int = 128  # output that each task must have room for before another starts
    speculative_tokens: int = 0
    cheap_rows: int = 16  # guesses fill a step only up to here: more rows cost what they save


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


class Scheduler:
    def __init__(self, pool: PagePool, policy: Policy, on_release: Callable[[int], None]) -> None:
        self.pool = pool
        self.policy = policy
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.running: list[Task] = []  # oldest first
        self._on_release = on_release
        self._plan: Plan = []
        self._promised: list[int] = []  # pages that are cached, but that the plan has yet to fill

    def add(self, task: Task) -> None:
        self.waiting[task] = None

    def end(self, task: Task) -> None:
        """Take a task out, whatever its state."""
        if task.state == "running":
            self._evict(task)
        self.waiting.pop(task, None)
        task.state = "ended"

    def schedule(self) -> Plan:
        """The next step. It is empty only when there are no tasks."""
        self._plan, self._promised = [], []
        self._grow_running()
        writing = [task for task in self.running if task.num_pending == 1]
        reading = [task for task in self.running if task.num_pending > 1]
        guess_limit = self._guess_limit()
        for task in writing:
            self._run(task, 1, self._guess(task, guess_limit) if guess_limit else ())

        work: float = self.policy.work_beside_streams if writing else self.policy.work_alone
        for task in reading:
            if self._chunk(task, task.num_computed, work) < task.num_pending:
                # Short prompts need not wait for the end of a long one.
                work = work / 2 + self._admit(work / 2, whole_only=True)
            work -= self._read(task, work)
        self._admit(work, whole_only=False)
        return self._plan

    def abandon(self) -> None:
        """The last plan failed: end its tasks, and trust no page that it was to fill."""
        for page in self._promised:
            self.pool.forget(page)
        for task, _ in self._plan:
            self.end(task)

    def _grow_running(self) -> None:
        """Give each task a page for its newest token, at the cost of the youngest tasks."""
        for task in self.running:  # preemption shortens the list from its end
            if len(task.token_ids) > len(task.pages) * PAGE_TOKENS:
                while not self.pool.num_available and task.state == "running":
                    self._preempt(self.running[-1])
                if task.state == "running":
                    task.pages.append(self.pool.take())

    def _preempt(self, task: Task) -> None:
        self._evict(task)
        task.state = "waiting"
        self.waiting[task] = None
        self.waiting.move_to_end(task, last=False)

    def _evict(self, task: Task) -> None:
        self.running.remove(task)
        self.pool.release(task.pages)
        task.pages = []
        self._on_release(task.id)

    def _admit(self, work: float, *, whole_only: bool) -> float:
        """Start waiting tasks while they fit, and return the work that is left."""
        if not self.waiting:
            return work
        reserved = sum(max(0, self._pages_wanted(task) - len(task.pages)) for task in self.running)
        while self.waiting and len(self.running) < self.policy.max_running:
            if self._plan and work < SMALLEST_CHUNK:
                break
            task = next(iter(self.waiting))
            shared = self.pool.find(task.page_keys(0, task.first_logit // PAGE_TOKENS))
            start = len(shared) * PAGE_TOKENS
            if whole_only and start + self._chunk(task, start, work) < len(task.token_ids):
                break
            needed = self._pages_wanted(task) - sum(page in self.pool.holders for page in shared)
            if self.running and reserved + needed > self.pool.num_available:
                break
            self._start(task, shared)
            reserved += self._pages_wanted(task) - len(task.pages)
            work -= self._read(task, work)
        return max(work, 0)

    def _pages_wanted(self, task: Task) -> int:
        return pages_for(len(task.token_ids) + min(task.tokens_left, self.policy.headroom_tokens))

    def _start(self, task: Task, shared: list[int]) -> None:
        self.pool.share(shared)
        num_new = pages_for(len(task.token_ids)) - len(shared)
        task.pages = shared + [self.pool.take() for _ in range(num_new)]
        task.num_offered_pages = len(shared)
        task.num_computed = len(shared) * PAGE_TOKENS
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

    def _read(self, task: Task, work: float) -> float:
        """Plan a chunk of a prompt, and return the work that it takes."""
        size = self._chunk(task, task.num_computed, work)
        self._run(task, size)
        if size < task.num_pending:
            return work  # all of it, so that only one prompt at a time is half read
        return size * _work_per_token(task, task.num_computed + size / 2)

    def _guess_limit(self) -> int:
        policy = self.policy
        if not (policy.speculative_tokens and policy.paged and self.running):
            return 0
        rows_each = max(policy.cheap_rows, policy.speculative_tokens + 1) // len(self.running)
        return max(0, min(policy.speculative_tokens, rows_each - 1))

    def _guess(self, task: Task, limit: int) -> Sequence[int]:
        """Guesses use spare pages only: they never cause a preemption."""
        room = (len(task.pages) + self.pool.num_available) * PAGE_TOKENS - len(task.token_ids)
        limit = min(limit, room, task.tokens_left - 1)
        guess = task.lookup.guess(limit) if limit > 0 else []
        while len(task.pages) < pages_for(len(task.token_ids) + len(guess)):
            task.pages.append(self.pool.take())
        return guess

    def _run(self, task: Task, num_tokens: int, guess: Sequence[int] = ()) -> None:
        start = task.num_computed
        end = start + num_tokens
        span = Span(
            sequence_id=task.id,
            token_ids=[*task.token_ids[start:end], *guess],
            start=start,
            pages=task.pages,
            num_logits=max(0, end - task.first_logit) + len(guess),
            adapter=task.job.adapter,
            prompt_length=task.prompt_length,
        )
        self._plan.append((task, span))
        first, last = task.num_offered_pages, end // PAGE_TOKENS
        if self.policy.paged and first < last:
            for page, key in zip(task.pages[first:last], task.page_keys(first, last), strict=True):
                if self.pool.remember(page, key):
                    self._promised.append(page)
            task.num_offered_pages = last


def _work_per_token(task: Task, position: float) -> float:
    return 1 + position / ATTENTION_TOKENS + SCORING_WORK * task.is_scoring
