"""Bounds the time that one step spends on grammars' masks.

Most masks take well under a millisecond, but a contrived grammar can take tens of them, for each
of its choices. So masks are computed before a step is planned, and tasks that miss the budget sit
that step out. They queue fairly: the task that has lately used the least time goes first.
"""

from .task import Task

MASK_SECONDS_PER_STEP = 0.2
HEAD_START_SECONDS = 0.02
SLOW_MASK_SECONDS = 0.005


def prepare_mask(task: Task) -> float:
    """Compute the task's next mask, if it needs one, and return the seconds that it took."""
    seconds = task.sampler.matcher.prepare() if task.sampler.matcher else 0.0
    if seconds:
        task.has_slow_mask = seconds > SLOW_MASK_SECONDS
    return seconds


def with_masks_ready(tasks: list[Task], budget_seconds: float) -> list[Task]:
    """Those of the decoding tasks that can take part in this step; at least one, if any."""
    queue = sorted((task for task in tasks if task.sampler.matcher), key=lambda t: t.mask_seconds)
    spent = 0.0
    for index, task in enumerate(queue):
        if spent > budget_seconds:
            # Forget old use, but leave cheap tasks and newcomers a little ahead of the queue.
            floor = max(task.mask_seconds - HEAD_START_SECONDS, 0.0)
            for other in queue:
                other.mask_seconds = max(other.mask_seconds - floor, 0.0)
            left_out = set(queue[index:])
            return [task for task in tasks if task not in left_out]
        seconds = prepare_mask(task)
        task.mask_seconds += seconds
        spent += seconds
    for task in queue:
        task.mask_seconds = 0.0
    return tasks
