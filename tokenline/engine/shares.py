"""What each caller holds and waits for, and the rules that compare two callers."""

import asyncio
import itertools
from collections import deque
from dataclasses import dataclass, field

_arrivals = itertools.count()


@dataclass(eq=False)
class Share:
    """One tenant's part of the service; without tenants, one request's."""

    id: str
    weight: float = 1.0
    arrival: int = field(default_factory=lambda: next(_arrivals))
    tickets: dict["Ticket", None] = field(default_factory=dict)  # oldest first
    num_admitted: int = 0  # the sequences of those tickets
    waiting: deque["Lease"] = field(default_factory=deque)
    running: dict["Lease", None] = field(default_factory=dict)  # oldest first
    prefilling_tokens: int = 0  # of the running leases that have had no step yet
    has_run: bool = False  # since it last had no tickets

    def level(self, num_places: int) -> float:
        """Scale a count by the weight, so that shares can be compared. Equal levels are fair."""
        return num_places / self.weight


@dataclass(eq=False)
class Ticket:
    """An admitted request's places in the queue, one for each choice."""

    request_id: str  # the prompts of one list have a ticket each, and the same id
    share: Share
    count: int
    deadline: asyncio.Timeout
    num_prefilling: int = 0
    has_begun: bool = False
    is_evicted: bool = False

    def begin(self) -> bool:
        """End its wait, after which it is never evicted. Return whether it was waiting."""
        if self.has_begun or self.is_evicted or self.deadline.expired():
            return False
        self.has_begun = True
        self.deadline.reschedule(None)
        return True


@dataclass(eq=False)
class Lease:
    """One choice's wait for a place in the runner, and then its stay there."""

    ticket: Ticket
    num_tokens: int  # that the runner has to read before its first step
    can_resume: bool  # if preempted after a step, it would resume with the same text
    is_awaited: bool  # other choices keep their places until it has had its first step
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    granted_at: float = 0.0
    is_prefilling: bool = False
    scope: asyncio.Timeout | None = None  # set while it is in the runner; expires to preempt it
    successor: "Lease | None" = None  # gets its place once it has left the runner

    @property
    def has_place(self) -> bool:
        return self in self.ticket.share.running

    @property
    def is_preemptible(self) -> bool:
        if self.scope is None:
            return False
        return not self.is_awaited if self.is_prefilling else self.can_resume


def may_preempt(claimant: Share, holder: Share, *, has_used_less: bool) -> bool:
    """Return whether `holder` must give a place to `claimant`, when no place is free.

    The holder is left with no less than the claimant, so it cannot take the place back.
    """
    num_held = len(holder.running)
    if not claimant.has_run and num_held > 1:
        return True
    # One that has used more still gets its places at once, if it asks for less than its share.
    num_wanted = len(claimant.running) + (1 if has_used_less else len(claimant.waiting))
    return claimant.level(num_wanted) <= holder.level(num_held - 1)
