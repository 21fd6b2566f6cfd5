"""The pages of layers with a sliding window: taken as chunks need them, and freed once passed.

A passed page stays in the prefix cache. It is the first to be evicted, unless a sequence that
resumes at one of the task's resume points would see it.
"""

from collections.abc import Iterable, Sequence

from ..model import NO_PAGE, PAGE_TOKENS
from .pages import PagePool, pages_for
from .task import REWRITTEN_TOKENS, Task


def pages_in_window(window: int, image_tokens: int = 0) -> int:
    """The most pages that a task needs at once, if `image_tokens` must run in one step."""
    return pages_for(window - 1) + 2 + pages_for(image_tokens)


class WindowPages:
    """Keeps each task's `window_pages` to about a window and its next span."""

    def __init__(self, pool: PagePool, window: int) -> None:
        self.pool = pool
        self.window = window

    def first_seen(self, position: int) -> int:
        """The index of the first page that the token at `position` sees."""
        return max(0, position - self.window + 1) // PAGE_TOKENS

    def find(self, keys: Sequence[bytes]) -> set[int]:
        """Each count of these pages after which the next token's whole window is cached."""
        counts = set()
        first_cached = 0  # where the current run of cached pages began
        for count, key in enumerate(keys, 1):
            if key not in self.pool.cached:
                first_cached = count
            if first_cached <= self.first_seen(count * PAGE_TOKENS):
                counts.add(count)
        return counts

    def has_room(self, task: Task, start: int, running: Iterable[Task], headroom: int) -> bool:
        """Whether all can fill their windows, if `task` joins them at `start`."""

        def wanted(each: Task) -> int:
            most_held = pages_in_window(self.window, each.longest_bidirectional_run)
            return min(each.pages_wanted(headroom), most_held)

        needed = wanted(task) - sum(page in self.pool.holders for page in self._seen(task, start))
        for other in running:
            needed += max(0, wanted(other) - len(other.window_pages) + other.num_passed_pages)
        return needed <= self.pool.num_available

    def start(self, task: Task) -> None:
        """Give the task the cached pages that its first new token sees."""
        shared = self._seen(task, task.num_computed)
        self.pool.share(shared)
        task.num_passed_pages = self.first_seen(task.num_computed)
        task.window_pages = [NO_PAGE] * task.num_passed_pages + shared

    def slide(self, task: Task) -> None:
        """Free the pages that the task has passed, but for those that its next turn would see."""
        kept = task.num_computed - REWRITTEN_TOKENS
        first = max(task.num_passed_pages, self.first_seen(kept - kept % PAGE_TOKENS))
        for index in range(task.num_passed_pages, first):
            is_wanted = any(
                self.first_seen(point) <= index <= point // PAGE_TOKENS
                for point in task.resume_points
            )
            self.pool.release([task.window_pages[index]], evict_first=not is_wanted)
            task.window_pages[index] = NO_PAGE
        task.num_passed_pages = first

    def release(self, task: Task) -> None:
        self.pool.release(task.window_pages[task.num_passed_pages :])
        task.window_pages = []

    def _seen(self, task: Task, start: int) -> list[int]:
        return self.pool.find(task.page_keys(self.first_seen(start), start // PAGE_TOKENS))
