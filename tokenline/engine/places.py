"""Shares the runner's places among callers.

A free place goes to the waiting caller that has used the fewest tokens for its weight; then to the
one with the fewest places; then to the first that came. When none is free, a caller that holds more
than its share has its youngest sequence preempted, which waits again and later resumes.
"""

import asyncio
import heapq
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenline.engine.shares import Lease, Share, may_preempt

# Each choice prefills the end of the prompt. Other requests wait behind only this many of them.
MAX_PREFILLING_CHOICES = 8
# vLLM prefills in order of arrival, so a newcomer waits for all that a flood has sent it.
PREFILL_TOKENS_ALONE = 4096
MIN_PREFILL_TOKENS = 64
RIVAL_SECONDS = 60.0  # a caller that was here this recently is likely to come back
REBALANCE_SECONDS = 0.1


class Places:
    """Lets `max_running` sequences into the runner, and decides whose they are."""

    def __init__(
        self, max_running: int, *, has_tenants: bool, lacks_memory: Callable[[], bool]
    ) -> None:
        self._max_running = max_running
        self._has_tenants = has_tenants
        self._lacks_memory = lacks_memory
        # Ordered sets: the shares that wait for a place, and those that hold one.
        self._backlogged: dict[Share, None] = {}
        self._holders: dict[Share, None] = {}
        self._leaving: set[Lease] = set()  # preempted, but still in the runner
        # Tokens over weight, by tenant, since the queue was last empty.
        self._weighted_usage: dict[str, float] = defaultdict(float)
        self._last_seen: dict[str, float] = {}  # the two tenants that had a step most recently
        self._num_running = self._num_unresumable = 0
        self._is_dispatch_due = False
        self._rebalance_timer: asyncio.TimerHandle | None = None

    @property
    def num_waiting(self) -> int:
        return sum(len(share.waiting) for share in self._backlogged)

    @asynccontextmanager
    async def hold(self, lease: Lease, *, was_preempted: bool) -> AsyncIterator[None]:
        """Wait for a place. If another caller claims it, the block is left early and quietly."""
        self._enqueue(lease, first=was_preempted)
        scope = asyncio.timeout(None)
        try:
            await lease.granted.wait()
            async with scope as lease.scope:
                yield
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._leaving.discard(lease)
            self.withdraw(lease)
            if lease.successor:
                lease.successor.granted.set()

    def withdraw(self, lease: Lease) -> None:
        """Give up a lease's place, or take it out of the queue if it has none yet."""
        share = lease.ticket.share
        if lease.has_place:
            self._vacate(lease)
        elif not lease.granted_at and lease in share.waiting:
            share.waiting.remove(lease)
            if not share.waiting:
                del self._backlogged[share]
        self._dispatch_soon()

    def end_prefill(self, lease: Lease) -> None:
        if lease.is_prefilling:
            lease.is_prefilling = False
            lease.ticket.num_prefilling -= 1
            lease.ticket.share.prefilling_tokens -= lease.num_tokens
            self._dispatch_soon()

    def charge(self, share: Share, num_tokens: int) -> None:
        """Count tokens against a tenant.

        Without tenants nothing is counted. Each new request would start from zero and go first, so
        a long one would never run.
        """
        if self._has_tenants:
            self._weighted_usage[share.id] += share.level(num_tokens)
            self._last_seen.pop(share.id, None)
            self._last_seen[share.id] = time.monotonic()
            if len(self._last_seen) > 2:
                del self._last_seen[next(iter(self._last_seen))]

    def _enqueue(self, lease: Lease, *, first: bool) -> None:
        share = lease.ticket.share
        if not self._backlogged and not first:
            self._weighted_usage.clear()  # use while nobody waited took nothing from anyone
        elif self._has_tenants and not share.waiting:  # and being away earns no credit
            least = min((self._weighted_usage[other.id] for other in self._backlogged), default=0)
            self._weighted_usage[share.id] = max(self._weighted_usage[share.id], least)
        self._backlogged[share] = None
        share.waiting.insert(0 if first else len(share.waiting), lease)
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """Schedule one dispatch for all the choices that come or go in this pass of the loop."""
        if self._backlogged and not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        if self._num_running < self._max_running:
            self._fill_free_places()
        while self._preempt_one():
            pass
        if not self._rebalance_timer and len(self._holders | self._backlogged) > 1:
            loop = asyncio.get_running_loop()
            self._rebalance_timer = loop.call_later(REBALANCE_SECONDS, self._rebalance)

    def _fill_free_places(self) -> None:
        queue = [(self._rank(share), share) for share in self._backlogged]
        heapq.heapify(queue)
        # A place that has been promised to a successor is counted once, as the successor's.
        num_blocked = sum(
            not (lease.successor and lease.successor.has_place) for lease in self._leaving
        )
        while queue and self._num_running + num_blocked < self._max_running:
            _, share = heapq.heappop(queue)
            if share.waiting and self._may_start(share):
                self._grant(share).granted.set()
                heapq.heappush(queue, (self._rank(share), share))

    def _rank(self, share: Share) -> tuple[float, float, int]:
        return self._weighted_usage.get(share.id, 0), share.level(len(share.running)), share.arrival

    def _may_start(self, share: Share) -> bool:
        if not share.running:
            return True
        lease = share.waiting[0]
        if lease.ticket.num_prefilling >= MAX_PREFILLING_CHOICES:
            return False
        # Sequences that could not be resumed leave an eighth of the places to newcomers.
        if not lease.can_resume and self._num_unresumable >= self._max_running * 7 // 8:
            return False
        if not self._has_tenants:
            return len(share.running) < self._max_running - 1
        prefilling = share.prefilling_tokens
        return not prefilling or prefilling + lease.num_tokens <= self._prefill_budget(share)

    def _prefill_budget(self, share: Share) -> int:
        """Return how many prompt tokens a tenant may have in prefill at once.

        Beside other tenants it is the size of a full batch, which at most doubles a step.
        """
        since = time.monotonic() - RIVAL_SECONDS
        if any(other != share.id and seen > since for other, seen in self._last_seen.items()):
            return max(self._max_running, MIN_PREFILL_TOKENS)
        return PREFILL_TOKENS_ALONE

    def _grant(self, share: Share) -> Lease:
        lease = share.waiting.popleft()
        if not share.waiting:
            del self._backlogged[share]
        share.running[lease] = None
        self._holders[share] = None
        share.has_run = True
        lease.is_prefilling = True
        share.prefilling_tokens += lease.num_tokens
        lease.granted_at = time.monotonic()
        self._num_running += 1
        self._num_unresumable += not lease.can_resume
        ticket = lease.ticket
        ticket.num_prefilling += 1
        if ticket.begin():
            self.charge(share, lease.num_tokens)
        return lease

    def _vacate(self, lease: Lease) -> None:
        share = lease.ticket.share
        self.end_prefill(lease)
        del share.running[lease]
        if not share.running:
            del self._holders[share]
        self._num_running -= 1
        self._num_unresumable -= not lease.can_resume

    def _preempt(self, lease: Lease) -> None:
        assert lease.scope
        self._vacate(lease)
        self._leaving.add(lease)
        lease.scope.reschedule(0)

    def _preemptible_shares(self) -> list[Share]:
        """Return the shares that could give up a place, the one with the most first."""
        floods = [
            share
            for share in self._holders
            if len(share.running) > 1 or (self._has_tenants and share.waiting)
        ]
        return sorted(floods, key=lambda share: share.level(len(share.running)), reverse=True)

    def _preempt_one(self) -> bool:
        """If no place is free, move one to a caller with a better claim. Return whether it did."""
        if self._num_running < self._max_running or not (floods := self._preemptible_shares()):
            return False
        claimants = sorted(filter(self._may_start, self._backlogged), key=self._rank)
        for holder in floods:
            if victim := next(
                (lease for lease in reversed(holder.running) if lease.is_preemptible), None
            ):
                for claimant in claimants:
                    if self._may_preempt(claimant, holder):
                        self._preempt(victim)
                        victim.successor = self._grant(claimant)
                        return True
                return False
        return False

    def _may_preempt(self, claimant: Share, holder: Share) -> bool:
        has_used_less = self._weighted_usage.get(claimant.id, 0) <= self._weighted_usage.get(
            holder.id, 0
        )
        if self._has_tenants and has_used_less and not claimant.has_run:
            return True  # even a flood's only place
        return may_preempt(claimant, holder, has_used_less=has_used_less)

    def _rebalance(self) -> None:
        """Dispatch on a timer, since usage changes with each token and KV pages may run out."""
        self._rebalance_timer = None
        if self._lacks_memory():
            self._free_memory()
        self._dispatch()

    def _free_memory(self) -> None:
        """Preempt sequences of the largest share, if a smaller one has a place but no KV pages."""
        if not (floods := self._preemptible_shares()):
            return
        flood, long_ago = floods[0], time.monotonic() - REBALANCE_SECONDS
        starved_since = [
            lease.granted_at
            for share in self._holders
            if share.level(len(share.running)) <= flood.level(len(flood.running) - 1)
            for lease in share.running
            if lease.is_prefilling and lease.granted_at < long_ago
        ]
        if not starved_since:
            return
        # Preempt those that wait in the runner ahead of the starved lease, and the youngest that
        # holds pages. They start again at once, but behind it.
        since = min(starved_since)
        ahead = [
            lease for lease in flood.running if lease.is_preemptible and lease.granted_at < since
        ]
        decoding = [lease for lease in ahead if not lease.is_prefilling]
        kept = set(decoding[:-1] or ahead[:1])
        for lease in reversed(ahead):
            if lease not in kept:
                self._preempt(lease)
