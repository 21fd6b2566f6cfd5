"""Shares the runner's places among callers.

A free place goes to the waiting caller that has used the fewest tokens for its weight; then to the
one with the fewest places; then to the first that came. When none is free, a caller that holds more
than its share has its youngest sequence stopped, which waits again and later goes on.
"""

import asyncio
import heapq
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenline.engine.shares import Share, Turn, may_take_place

# Each choice prefills the end of the prompt. Other requests wait behind only this many of them.
MAX_PREFILLING_CHOICES = 8
# vLLM prefills in order of arrival, so a newcomer waits for all that a flood has sent it.
PREFILL_TOKENS_ALONE = 4096
MIN_PREFILL_TOKENS = 64
RIVAL_SECONDS = 60.0  # a caller that was here this recently is likely to come back
REVIEW_SECONDS = 0.1


class Places:
    """Lets `max_running` sequences into the runner, and decides whose they are."""

    def __init__(
        self, max_running: int, *, has_tenants: bool, lacks_memory: Callable[[], bool]
    ) -> None:
        self._max_running = max_running
        self._has_tenants = has_tenants
        self._lacks_memory = lacks_memory
        self._backlogged: dict[Share, None] = {}
        self._holders: dict[Share, None] = {}
        self._leaving: set[Turn] = set()  # stopped, but still in the runner
        # Tokens over weight, by tenant, since the queue was last empty.
        self._use: dict[str, float] = defaultdict(float)
        self._last_seen: dict[str, float] = {}  # the two tenants that had a step most recently
        self._num_running = self._num_unstoppable = 0
        self._is_dispatch_due = False
        self._review_timer: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        return sum(len(share.waiting) for share in self._backlogged)

    @asynccontextmanager
    async def hold(self, turn: Turn, *, was_stopped: bool) -> AsyncIterator[None]:
        """Wait for a place. If another caller claims it, the block is left early and quietly."""
        self._enqueue(turn, first=was_stopped)
        scope = asyncio.timeout(None)
        try:
            await turn.granted.wait()
            async with scope as turn.scope:
                yield
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._leaving.discard(turn)
            self.withdraw(turn)
            if turn.successor:
                turn.successor.granted.set()

    def withdraw(self, turn: Turn) -> None:
        share = turn.ticket.share
        if turn.has_place:
            self._vacate(turn)
        elif not turn.granted_at and turn in share.waiting:
            share.waiting.remove(turn)
            if not share.waiting:
                del self._backlogged[share]
        self._dispatch_soon()

    def end_prefill(self, turn: Turn) -> None:
        if turn.is_prefilling:
            turn.is_prefilling = False
            turn.ticket.num_prefilling -= 1
            turn.ticket.share.prefilling_tokens -= turn.num_tokens
            self._dispatch_soon()

    def charge(self, share: Share, num_tokens: int) -> None:
        """Requests are not charged: there is always a new one, so a long one would never run."""
        if self._has_tenants:
            self._use[share.id] += share.level(num_tokens)
            self._last_seen.pop(share.id, None)
            self._last_seen[share.id] = time.monotonic()
            if len(self._last_seen) > 2:
                del self._last_seen[next(iter(self._last_seen))]

    def _enqueue(self, turn: Turn, *, first: bool) -> None:
        share = turn.ticket.share
        if not self._backlogged and not first:
            self._use.clear()  # what was used while nobody waited took nothing from anyone
        elif self._has_tenants and not share.waiting:  # and being away earns no credit
            least = min((self._use[other.id] for other in self._backlogged), default=0)
            self._use[share.id] = max(self._use[share.id], least)
        self._backlogged[share] = None
        share.waiting.insert(0 if first else len(share.waiting), turn)
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """Once for all the choices that come or go in one turn of the event loop."""
        if self._backlogged and not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        if self._num_running < self._max_running:
            self._fill_free_places()
        while self._take_place():
            pass
        if not self._review_timer and len(self._holders | self._backlogged) > 1:
            loop = asyncio.get_running_loop()
            self._review_timer = loop.call_later(REVIEW_SECONDS, self._review)

    def _fill_free_places(self) -> None:
        queue = [(self._rank(share), share) for share in self._backlogged]
        heapq.heapify(queue)
        # A place that has been promised to a successor is counted once, as the successor's.
        num_blocked = sum(not (t.successor and t.successor.has_place) for t in self._leaving)
        while queue and self._num_running + num_blocked < self._max_running:
            _, share = heapq.heappop(queue)
            if share.waiting and self._may_start(share):
                self._grant(share).granted.set()
                heapq.heappush(queue, (self._rank(share), share))

    def _rank(self, share: Share) -> tuple[float, float, int]:
        return self._use.get(share.id, 0), share.level(len(share.running)), share.arrival

    def _may_start(self, share: Share) -> bool:
        if not share.running:
            return True
        turn = share.waiting[0]
        if turn.ticket.num_prefilling >= MAX_PREFILLING_CHOICES:
            return False
        # Sequences that could not be stopped leave an eighth of the places to newcomers.
        if not turn.can_go_on and self._num_unstoppable >= self._max_running * 7 // 8:
            return False
        if not self._has_tenants:
            return len(share.running) < self._max_running - 1
        prefilling = share.prefilling_tokens
        return not prefilling or prefilling + turn.num_tokens <= self._prefill_budget(share)

    def _prefill_budget(self, share: Share) -> int:
        """Beside others, as many tokens as a full batch has, which at most doubles a step."""
        since = time.monotonic() - RIVAL_SECONDS
        if any(other != share.id and seen > since for other, seen in self._last_seen.items()):
            return max(self._max_running, MIN_PREFILL_TOKENS)
        return PREFILL_TOKENS_ALONE

    def _grant(self, share: Share) -> Turn:
        turn = share.waiting.popleft()
        if not share.waiting:
            del self._backlogged[share]
        share.running[turn] = self._holders[share] = None
        share.has_run = turn.is_prefilling = True
        share.prefilling_tokens += turn.num_tokens
        turn.granted_at = time.monotonic()
        self._num_running += 1
        self._num_unstoppable += not turn.can_go_on
        ticket = turn.ticket
        ticket.num_prefilling += 1
        if ticket.begin():
            self.charge(share, turn.num_tokens)
        return turn

    def _vacate(self, turn: Turn) -> None:
        share = turn.ticket.share
        self.end_prefill(turn)
        del share.running[turn]
        if not share.running:
            del self._holders[share]
        self._num_running -= 1
        self._num_unstoppable -= not turn.can_go_on

    def _stop(self, turn: Turn) -> None:
        assert turn.scope
        self._vacate(turn)
        self._leaving.add(turn)
        turn.scope.reschedule(0)

    def _floods(self) -> list[Share]:
        """Those that have a place to spare, the one with the most first."""
        floods = [
            share
            for share in self._holders
            if len(share.running) > 1 or (self._has_tenants and share.waiting)
        ]
        return sorted(floods, key=lambda share: share.level(len(share.running)), reverse=True)

    def _take_place(self) -> bool:
        if self._num_running < self._max_running or not (floods := self._floods()):
            return False
        claimants = sorted(filter(self._may_start, self._backlogged), key=self._rank)
        for holder in floods:
            if victim := next((turn for turn in reversed(holder.running) if turn.can_stop), None):
                for claimant in claimants:
                    if self._may_take_place(claimant, holder):
                        self._stop(victim)
                        victim.successor = self._grant(claimant)
                        return True
                return False
        return False

    def _may_take_place(self, claimant: Share, holder: Share) -> bool:
        has_used_less = self._use.get(claimant.id, 0) <= self._use.get(holder.id, 0)
        if self._has_tenants and has_used_less and not claimant.has_run:
            return True  # even a flood's only place
        return may_take_place(claimant, holder, has_used_less=has_used_less)

    def _review(self) -> None:
        """Use changes with each token, and a place is no good to a sequence that gets no pages."""
        self._review_timer = None
        if self._lacks_memory():
            self._free_memory()
        self._dispatch()

    def _free_memory(self) -> None:
        if not (floods := self._floods()):
            return
        flood, long_ago = floods[0], time.monotonic() - REVIEW_SECONDS
        starved_since = [
            turn.granted_at
            for share in self._holders
            if share.level(len(share.running)) <= flood.level(len(flood.running) - 1)
            for turn in share.running
            if turn.is_prefilling and turn.granted_at < long_ago
        ]
        if not starved_since:
            return
        # Stop those that wait in the runner ahead of the starved turn, and the youngest that holds
        # pages. They start again at once, but behind it.
        since = min(starved_since)
        ahead = [turn for turn in flood.running if turn.can_stop and turn.granted_at < since]
        decoding = [turn for turn in ahead if not turn.is_prefilling]
        kept = set(decoding[:-1] or ahead[:1])
        for turn in reversed(ahead):
            if turn not in kept:
                self._stop(turn)
