"""The states of recurrent layers: a slot for each running task, and snapshots in the spare slots.

A state cannot be wound back, so a prefix is reusable only where a snapshot was taken. That is at
page boundaries, under the page's key: at a task's resume points, at the latest boundary of its
reply, and where it is preempted or ends, if that is a boundary. A snapshot is an idle slot, so it
never keeps a task from starting.
"""

from ..model import PAGE_TOKENS
from .pages import PagePool
from .task import REWRITTEN_TOKENS, Task

Copy = tuple[int, int]  # from one slot to another


class StateSlots:
    """Hands out slots, and lists the copies that must be made, in order, before the next step."""

    def __init__(self, pool: PagePool, min_tokens: int) -> None:
        """A snapshot must save `min_tokens` of prefill to be worth its memory."""
        self.pool = pool
        self.min_tokens = min_tokens
        self.copies: list[Copy] = []

    def start(self, task: Task) -> None:
        """Give the task a slot, which starts from a snapshot if the task has a cached prefix."""
        snapshot = None
        if task.num_computed:
            key = task.key_at(task.num_computed)
            snapshot = self.pool.cached[key]
            self.pool.touch(key)
        task.state_slot = self.pool.take()  # the snapshot's own, if there is no other
        task.rolling_keys = []
        if snapshot is not None and snapshot != task.state_slot:
            self.copies.append((snapshot, task.state_slot))

    def snapshot(self, task: Task) -> None:
        """Save the state that the last step left, if it is worth saving."""
        position = task.num_computed
        offset = position % PAGE_TOKENS
        if offset in (0, REWRITTEN_TOKENS):
            # Until now the reply might have ended too soon after the latest for that to be of use.
            while len(task.rolling_keys) > 1:
                self.pool.discard(task.rolling_keys.pop(0))
        is_rolling = position not in task.resume_points
        if offset or (is_rolling and position < max(task.prompt_length, self.min_tokens)):
            return
        self._touch_own(task)
        key = task.key_at(position)
        if key in self.pool.cached or not self.pool.num_available:
            return
        slot = self.pool.take()
        self.copies.append((task.state_slot, slot))
        self.pool.publish(slot, key)
        self.pool.release([slot])
        if is_rolling:
            task.rolling_keys.append(key)

    def release(self, task: Task, *, has_failed: bool) -> None:
        self._touch_own(task)
        position = task.num_computed
        if not has_failed and position % PAGE_TOKENS == 0 and position >= self.min_tokens:
            self.pool.publish(task.state_slot, task.key_at(position))
        self.pool.release([task.state_slot])

    def _touch_own(self, task: Task) -> None:
        """A task's snapshots are for its next turn, so they must not age while it runs."""
        reached = (point for point in task.resume_points[1:] if point <= task.num_computed)
        for key in [*task.rolling_keys, *map(task.key_at, reached)]:
            self.pool.touch(key)
