"""Each caller's recent use of the model, by which the scheduler orders them.

Use decays with every step. So a newcomer goes first, nobody saves up a claim by staying away, and
callers that all have work waiting get it in proportion to their weights.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from .task import Task

DECAY_PER_STEP = 0.98
FORGOTTEN_USE = 0.01


class Shares:
    """Counts work by caller, divided by the caller's weight."""

    def __init__(self) -> None:
        self._use: dict[str, float] = {}

    def use(self, task: Task) -> float:
        """The recent use of the task's caller."""
        return self._use.get(task.job.caller, 0.0)

    def charge(self, task: Task, work: float) -> None:
        self._use[task.job.caller] = self.use(task) + work / task.job.weight

    def decay(self) -> None:
        self._use = {
            caller: use * DECAY_PER_STEP for caller, use in self._use.items() if use > FORGOTTEN_USE
        }

    def by_caller(self, tasks: Iterable[Task]) -> list[list[Task]]:
        """Each caller's tasks in their order, the least served caller first."""
        groups: dict[str, list[Task]] = {}
        for task in tasks:
            groups.setdefault(task.job.caller, []).append(task)
        return sorted(groups.values(), key=lambda group: self.use(group[0]))

    def most_served(self, running: Sequence[Task]) -> Task:
        """The youngest task of the caller that has used the most."""
        return max(reversed(running), key=self.use)

    def displaced_by(self, task: Task, running: Sequence[Task]) -> Task | None:
        """A running task of an overserved caller, to be preempted for `task`, if there is one.

        That caller keeps at least one place, and at least its share, so the two never swap back.
        """
        places = Counter(each.job.caller for each in running)
        own = places[task.job.caller]
        share = (own + 1) / task.job.weight if own else 0
        owing = [
            each
            for each in running
            if self.use(each) > self.use(task)
            and (kept := places[each.job.caller] - 1)
            and kept / each.job.weight >= share
        ]
        return self.most_served(owing) if owing else None
