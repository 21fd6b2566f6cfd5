"""Decides what each step runs, from ids and counts alone.

- Every task that is decoding gets a row in every step. Prompts share a budget of work beside them,
  so a long prompt is prefilled in chunks, and no stream waits long for a step.
- The least served caller's prompts go first, in order of arrival; its short ones may pass a long
  one. A task starts only when there is room for all to go on for a while. If pages run out anyway,
  the youngest task of the most served caller gives up its own, and is first to start again.
- A page is cached as soon as it is planned, so tasks that start together compute a shared prefix
  once. Each plan must therefore run, or be given to `abandon`. A recurrent state can be shared
  only after the step that computes it, so there the later tasks wait for its snapshot.
"""

from collections import OrderedDict, deque
from collections.abc import Callable

from ..model import Span
from .caches import LOOKAHEAD_TASKS, Caches, PrefixHit
from .drafting import Drafter
from .grammar_masks import with_masks_ready
from .policy import SMALLEST_CHUNK, Policy, work_per_token
from .prompt_lookup import Draft
from .shares import Shares
from .task import Task

Plan = list[tuple[Task, Span]]


class Scheduler:
    """Queues, starts and preempts tasks, and plans a span for each that runs in a step."""

    def __init__(
        self, caches: Caches, policy: Policy, drafter: Drafter, on_release: Callable[[int], None]
    ) -> None:
        self.caches = caches
        self.policy = policy
        self.waiting: OrderedDict[Task, None] = OrderedDict()
        self.running: list[Task] = []  # oldest first
        self._drafter = drafter
        self._on_release = on_release
        self._shares = Shares()
        self._plan: Plan = []
        self._is_full = False  # a task lacked room in this step, so no later one may start
        self._was_cut_short = False  # the last step left out the callers that had used the most

    def add(self, task: Task) -> None:
        if self._has_outgrown_rope(task):
            task.become_long()
        self.waiting[task] = None

    def end(self, task: Task, *, has_failed: bool = False) -> None:
        """Take a task out, whatever its state."""
        if task.state == "running":
            self._evict(task, has_failed=has_failed)
        self.waiting.pop(task, None)
        task.state = "ended"

    def schedule(self) -> Plan:
        """The next step. It is empty only if no task can run before the last step is collected."""
        self._plan = []
        self._shares.decay()
        self.caches.begin_step(self.running)
        if self.caches.spec.rope_switch:
            self._restart_outgrown()
        self._grow_running()
        self._make_room()
        decoding = [task for task in self.running if task.is_decoding and self._can_decode(task)]
        decoding = with_masks_ready(decoding, self.policy.mask_seconds)
        drafts = self._drafter.propose(decoding, len(self.running))
        for task in decoding:
            self._run(task, 1, drafts.get(task))
        self._plan_prompts(self.policy.work_beside_streams if decoding else self.policy.work_alone)
        return self._plan

    def abandon(self) -> None:
        """The last plan failed: end its tasks, and trust no page that it was to fill."""
        self.caches.discard_unfilled()
        for task, _ in self._plan:
            self.end(task, has_failed=True)

    def _can_decode(self, task: Task) -> bool:
        """A task whose token is still on the device runs ahead, unless that token may matter."""
        if task.last_row is None:
            return True
        is_at_switch = len(task.token_ids) == self.caches.spec.rope_switch
        return task.tokens_left > 1 and not (is_at_switch or task.has_slow_mask)

    def _has_outgrown_rope(self, task: Task) -> bool:
        switch = self.caches.spec.rope_switch
        return switch is not None and not task.is_long and len(task.token_ids) > switch

    def _restart_outgrown(self) -> None:
        """LongRoPE changes every position's rotation at a length, and so all that was cached."""
        for task in reversed(list(filter(self._has_outgrown_rope, [*self.running, *self.waiting]))):
            if task.state == "running":
                self._preempt(task)
            task.become_long()

    def _grow_running(self) -> None:
        """Give each task a page for its next token. If none is left, preempt a task."""
        for task in filter(self._can_decode, list(self.running)):
            while task.state == "running" and not self.caches.grow(task, task.num_computed + 1):
                self._preempt(self._shares.most_served(self.running))

    def _make_room(self) -> None:
        """A caller that holds more than its share gives up places to the least served one."""
        if not self.waiting:
            return
        task = min(self.waiting, key=self._shares.use)
        while displaced := self._shares.displaced_by(task, self.running):
            if self._has_room(task, self.caches.find(task)):
                return
            self._preempt(displaced)

    def _preempt(self, task: Task) -> None:
        self._evict(task)
        task.state = "waiting"
        self.waiting[task] = None
        self.waiting.move_to_end(task, last=False)

    def _evict(self, task: Task, *, has_failed: bool = False) -> None:
        self.running.remove(task)
        self.caches.release(task, has_failed=has_failed)
        self._drafter.release(task)
        self._on_release(task.id)

    def _plan_prompts(self, work: float) -> None:
        prompts = [*(task for task in self.running if not task.is_decoding), *self.waiting]
        if any(task.job.caller for task in prompts):
            work = min(work, self.policy.work_among_callers)
        self._is_full = False
        may_cut_short, self._was_cut_short = not self._was_cut_short, False
        most_use = None
        for tasks in self._shares.by_caller(prompts):
            # To fill the step from a flood would delay the first token of those already in it.
            if may_cut_short and most_use is not None and self._shares.use(tasks[0]) > most_use:
                self._was_cut_short = True
                return
            if (left := self._serve(deque(tasks), work)) < work:
                most_use = 2 * self._shares.use(tasks[0]) + work / tasks[0].job.weight
            work = left

    def _serve(self, queue: deque[Task], work: float) -> float:
        """Plan one caller's prompts, and return the work that is left."""
        while queue and (work >= SMALLEST_CHUNK or not self._plan) and self._start(queue[0]):
            task = queue.popleft()
            if self.policy.chunk(task, task.num_computed, work) < task.num_pending:
                work -= self._serve_short(queue, task.num_pending // 2, work / 2)
            work -= self._prefill(task, work)
        return work

    def _serve_short(self, queue: deque[Task], most_tokens: int, work: float) -> float:
        """Let short prompts pass a long one, shortest first. Return the work that they take."""
        sizes = {task: task.num_pending for task in queue if task.state == "running"}
        for index, task in enumerate(queue):
            if task.state == "waiting":
                cached = self.caches.find(task).start if index < LOOKAHEAD_TASKS else 0
                sizes[task] = len(task.token_ids) - cached
        spent = 0.0
        for task in sorted(sizes, key=sizes.__getitem__):
            if sizes[task] > most_tokens or work - spent < SMALLEST_CHUNK:
                break
            if self._start(task):
                queue.remove(task)
                spent += self._prefill(task, work - spent)
        return spent

    def _has_room(self, task: Task, hit: PrefixHit) -> bool:
        has_place = len(self.running) < self.policy.max_running
        headroom = self.policy.headroom_tokens
        return has_place and self.caches.has_room(task, hit, self.running, headroom)

    def _start(self, task: Task) -> bool:
        """Start the task if it waits and can start. Return whether it is running."""
        if task.state == "running":
            return True
        if self._is_full or task.last_row is not None:
            return False
        hit = self.caches.find(task)
        self._is_full = not self._has_room(task, hit)
        if self._is_full:
            return False
        if self.policy.paged and self.caches.is_prefix_in_flight(task, hit, self.running):
            return False
        self.caches.start(task, hit)
        if task.cached_tokens is None:
            task.cached_tokens = min(task.num_computed, task.prompt_length)
        del self.waiting[task]
        self.running.append(task)
        task.state = "running"
        return True

    def _prefill(self, task: Task, work: float) -> float:
        """Plan a chunk of a prompt, and return the work that it takes."""
        start = task.num_computed
        end = start + self.policy.chunk(task, start, work)
        end = self.caches.end_of_chunk(task, end, self.waiting)
        if end == start and task.images:  # a bidirectional image waits for window pages
            return 0.0
        self.caches.grow(task, end)
        spent = self._run(task, end - start)
        must_stop = end == task.adapter_start or (self.caches.states and end in task.resume_points)
        if end < len(task.token_ids) and not must_stop:
            return max(work, spent)  # all of it, so that few prompts at a time are half done
        return spent

    def _run(self, task: Task, num_tokens: int, draft: Draft | None = None) -> float:
        """Plan a span, and return the work for which its caller is charged."""
        start = task.num_computed
        end = start + num_tokens
        drafted = draft.token_ids if draft else ()
        is_ahead = task.last_row is not None
        span = Span(
            sequence_id=task.id,
            token_ids=[0] if is_ahead else [*task.token_ids[start:end], *drafted],
            start=start,
            pages=task.pages,
            num_logits=1 if is_ahead else max(0, end - task.first_logit) + len(drafted),
            adapter=task.adapter if start >= task.adapter_start else None,
            prompt_length=task.prompt_length,
            window_pages=task.window_pages,
            state=task.state_slot,
            is_long=task.is_long,
            adapter_start=task.adapter_start,
            last_row=task.last_row,
            images=task.images,
        )
        task.draft = draft
        self._plan.append((task, span))
        if self.policy.paged:
            self.caches.publish(task, end)
        work = num_tokens * work_per_token(task, start + num_tokens / 2)
        self._shares.charge(task, work)
        return work
