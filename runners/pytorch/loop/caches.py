"""What tasks hold of the three kinds of cache, and where a prompt can resume from them.

Full pages serve any prefix. Windows and states serve only some, so a task has resume points: the
page boundaries at which a later prompt is likely to leave it. They are near the end of its prompt,
where it parts from a cached or a waiting prompt, and where an activated adapter begins. Windows are
kept there, and states saved.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..model import NO_PAGE, PAGE_TOKENS, CacheSpec
from .pages import PagePool, pages_for
from .states import Copy, StateSlots
from .task import REWRITTEN_TOKENS, Task
from .windows import WindowPages

# A snapshot inside a prompt costs a step, which is a tenth of what it must save.
MIN_SNAPSHOT_TOKENS = 128
LOOKAHEAD_TASKS = 16  # how far into the queue a prefill looks for prompts that share its start


class PrefixHit(NamedTuple):
    """What the prefix cache has for a prompt."""

    pages: list[int]  # the task can start after these
    num_matched: int  # tokens that are in full pages, though windows or states may lack them

    @property
    def start(self) -> int:
        return len(self.pages) * PAGE_TOKENS


class Caches:
    """Lends pages, window pages and state slots to tasks. It holds ids only, and no tensors."""

    def __init__(
        self,
        spec: CacheSpec,
        pages: PagePool,
        window_pages: PagePool,
        states: PagePool,
        min_snapshot_tokens: int = MIN_SNAPSHOT_TOKENS,
    ) -> None:
        """A pool that the model has no layer for goes unused, but `pages` always holds the keys."""
        self.spec = spec
        self.pages = pages
        self.windows = WindowPages(window_pages, spec.window) if spec.window_page_bytes else None
        self.states = StateSlots(states, min_snapshot_tokens) if spec.state_bytes else None
        self._pools = [pages, *(kind.pool for kind in (self.windows, self.states) if kind)]
        self._has_only_pages = len(self._pools) == 1
        self._spare_idle_pages = pages.idle_limit

    @property
    def usage(self) -> float:
        """The share that tasks hold of the fullest pool."""
        return max(len(pool.holders) / pool.num_pages for pool in self._pools)

    @property
    def num_tokens(self) -> int:
        """How many tokens' keys and values there is memory for."""
        pool = self.windows.pool if self.windows and not self.spec.page_bytes else self.pages
        return pool.num_pages * PAGE_TOKENS

    def begin_step(self, running: Iterable[Task]) -> None:
        """The last plan has run: trust what it filled, and act on how far each task has come."""
        for pool in self._pools:
            pool.unfilled_keys.clear()
        if self._has_only_pages:
            return
        for task in running:
            if self.windows:
                self.windows.slide(task)
            if self.states:
                self.states.snapshot(task)

    def pop_copies(self) -> list[Copy]:
        """The copies between state slots to make, in order, before the planned step."""
        if not self.states:
            return []
        copies, self.states.copies = self.states.copies, []
        return copies

    def discard_unfilled(self) -> None:
        """The plan failed: take all that it was to fill out of the prefix cache."""
        for pool in self._pools:
            while pool.unfilled_keys:
                pool.discard(pool.unfilled_keys.pop())

    def forget_all(self) -> None:
        """Empty the prefix cache."""
        for pool in self._pools:
            for key in list(pool.cached):
                pool.discard(key)

    def find(self, task: Task) -> PrefixHit:
        """The longest prefix of the task for which every kind of cache has what it needs."""
        pages = self.pages.find(task.page_keys(0, task.first_logit // PAGE_TOKENS))
        num_matched = len(pages) * PAGE_TOKENS
        if self._has_only_pages:
            return PrefixHit(pages, num_matched)
        keys = list(task.page_keys(0, len(pages)))
        counts: Iterable[int] = self.windows.find(keys) if self.windows else range(1, len(keys) + 1)
        if self.states:
            counts = [count for count in counts if keys[count - 1] in self.states.pool.cached]
        return PrefixHit(pages[: max(counts, default=0)], num_matched)

    def has_room(self, task: Task, hit: PrefixHit, running: Sequence[Task], headroom: int) -> bool:
        """Whether all could write `headroom` more tokens, if the task joined them."""
        reserved = sum(max(0, each.pages_wanted(headroom) - len(each.pages)) for each in running)
        needed = task.pages_wanted(headroom) - sum(page in self.pages.holders for page in hit.pages)
        if running and reserved + needed > self.pages.num_available:
            return False
        if self.windows and not self.windows.has_room(task, hit.start, running, headroom):
            return False
        return not self.states or self.states.pool.num_available > 0

    def is_prefix_in_flight(self, task: Task, hit: PrefixHit, running: Iterable[Task]) -> bool:
        """Whether a running task is about to compute more of this one's prompt for it."""
        prefilling = [other for other in running if not other.is_decoding]
        end = hit.num_matched + PAGE_TOKENS
        if end <= task.first_logit and any(
            other.num_published_pages * PAGE_TOKENS < end <= len(other.token_ids)
            and task.key_at(end) == other.key_at(end)
            for other in prefilling
        ):
            return True
        return self.states is not None and any(
            task.key_at(point) == other.key_at(point)
            for other in prefilling
            for point in other.resume_points
            if point > other.num_computed
            and hit.start + self.states.min_tokens <= point <= task.first_logit
        )

    def start(self, task: Task, hit: PrefixHit) -> None:
        """Give the task its cached prefix, and new pages for the rest of its tokens."""
        self.pages.share(hit.pages)
        num_new = pages_for(len(task.token_ids)) - len(hit.pages)
        task.pages = hit.pages + [self.pages.take() for _ in range(num_new)]
        task.num_published_pages = len(hit.pages)
        task.num_computed = hit.start
        if self._has_only_pages:
            return
        task.resume_points = [hit.start]
        self._add_resume_point(task, hit.num_matched)
        self._add_resume_point(task, task.adapter_start)
        self._add_resume_point(task, task.prompt_length - REWRITTEN_TOKENS)
        if self.windows:
            self.windows.start(task)
        if self.states:
            self.states.start(task)
        self.grow(task, hit.start + 1)  # before another's chunk takes the last window page

    def room(self, task: Task) -> int:
        """The length up to which the task can be given pages."""
        num_pages = len(task.pages) + self.pages.num_available
        if self.windows:
            num_pages = min(num_pages, len(task.window_pages) + self.windows.pool.num_available)
        return num_pages * PAGE_TOKENS

    def grow(self, task: Task, length: int) -> bool:
        """Give the task pages for that many tokens, if there is room."""
        if not self.windows and length <= len(task.pages) * PAGE_TOKENS:
            return True
        if length > self.room(task):
            return False
        while len(task.pages) * PAGE_TOKENS < length:
            task.pages.append(self.pages.take())
        while self.windows and len(task.window_pages) * PAGE_TOKENS < length:
            task.window_pages.append(self.windows.pool.take())
        return True

    def end_of_chunk(self, task: Task, end: int, waiting: Iterable[Task]) -> int:
        """Where a chunk of the task's prompt must stop, which is usually at `end` or before.

        A bidirectional image runs whole, even past `end`. With no room for it, the chunk is empty.
        """
        end = self._end_for_caches(task, end, waiting)
        if not (task.images and (run := task.images.bidirectional_run_at(end))):
            return end
        if task.num_computed < run.start:
            return run.start
        return run.end if run.end <= self.room(task) else task.num_computed

    def _end_for_caches(self, task: Task, end: int, waiting: Iterable[Task]) -> int:
        if task.num_computed < task.adapter_start:  # a span has one adapter
            end = min(end, task.adapter_start)
        if self._has_only_pages:
            return end
        for other in itertools.islice(waiting, LOOKAHEAD_TASKS):
            self._add_resume_point(task, _shared_length(task, other))
        end = min(end, self.room(task))
        if not self.states:
            return end
        boundary = end - end % PAGE_TOKENS
        if end not in (task.adapter_start, len(task.token_ids)) and boundary > task.num_computed:
            end = boundary  # so that a preemption leaves a snapshot
        return min([end, *(point for point in task.resume_points if point > task.num_computed)])

    def publish(self, task: Task, length: int) -> None:
        """Put the full pages among the task's first tokens in the prefix cache."""
        first, last = task.num_published_pages, min(length, len(task.token_ids)) // PAGE_TOKENS
        if first >= last:
            return
        # What was computed again for want of a window or a state takes the old page's place.
        replace = not self._has_only_pages
        for index, key in enumerate(task.page_keys(first, last), first):
            self.pages.publish(task.pages[index], key, replace=replace)
            if self.windows and task.window_pages[index] != NO_PAGE:
                self.windows.pool.publish(task.window_pages[index], key, replace=True)
        task.num_published_pages = last

    def release(self, task: Task, *, has_failed: bool) -> None:
        """Take back all that a task holds. After a failed step, nothing more of it is cached."""
        if not has_failed and not self._has_only_pages:
            # One lost page would make the windows and snapshots after it useless. So all of
            # them count as just used, and the idle limit leaves room for the longest sequence.
            task.num_published_pages = 0
            self.publish(task, task.num_computed)
            limit = self._spare_idle_pages + len(task.pages)
            self.pages.idle_limit = max(self.pages.idle_limit, limit)
        self.pages.release(task.pages)
        task.pages = []
        if self.windows:
            self.windows.release(task)
        if self.states:
            self.states.release(task, has_failed=has_failed)

    def _add_resume_point(self, task: Task, position: int) -> None:
        """Add the page boundary before `position`, unless an earlier point does nearly as well."""
        point = position - position % PAGE_TOKENS
        if point > task.num_computed:
            index = bisect.bisect(task.resume_points, point)
            gain = point - task.resume_points[index - 1]
            if gain >= (self.states.min_tokens if self.states else PAGE_TOKENS):
                task.resume_points.insert(index, point)


def _shared_length(task: Task, other: Task) -> int:
    """How many tokens of `task` the other could reuse. Pages that are computed count as shared."""
    count = task.num_computed // PAGE_TOKENS
    last = min(len(task.token_ids), other.first_logit) // PAGE_TOKENS
    for own, others in zip(task.page_keys(count, last), other.page_keys(count, last), strict=True):
        if own != others:
            break
        count += 1
    return count * PAGE_TOKENS
