"""The queue in front of the runner, counted in sequences: a request holds one per choice."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenline.engine.places import Places
from tokenline.engine.shares import Share, Ticket
from tokenline.errors import BadRequestError, OverloadedError
from tokenline.pooling_request import PoolingRequest
from tokenline.request import Request
from tokenline.settings import Settings


class Admission:
    """Decides which requests may wait. `places` then decides which of their choices run."""

    def __init__(self, settings: Settings, lacks_memory: Callable[[], bool]) -> None:
        self._has_tenants = settings.keys_file is not None
        self._max_running = settings.max_num_seqs
        self._max_seconds = settings.max_queue_seconds
        self._capacity = settings.max_num_seqs + settings.max_queue
        self._shares: dict[str, Share] = {}
        self._num_admitted = 0
        self.places = Places(
            self._max_running, has_tenants=self._has_tenants, lacks_memory=lacks_memory
        )

    @asynccontextmanager
    async def admit(self, request: Request | PoolingRequest) -> AsyncIterator[Ticket]:
        """Admit a request to the queue while the block runs, or refuse it at once."""
        share_id = request.caller.id if self._has_tenants else request.id
        share = self._shares.get(share_id) or Share(share_id)
        share.weight = request.caller.weight
        self._check_limits(request, share)
        if self._num_admitted + request.n > self._capacity:
            self._make_room(share, request.n)
        ticket = Ticket(request.id, share, request.n, asyncio.timeout(self._max_seconds))
        self._add(ticket)
        try:
            async with ticket.deadline:
                yield ticket
        except TimeoutError:
            if not ticket.deadline.expired():
                raise
            raise self._why_it_ended(ticket) from None
        finally:
            self._remove(ticket)

    def _check_limits(self, request: Request | PoolingRequest, share: Share) -> None:
        count, limit = request.n, request.caller.max_sequences
        if count > self._capacity:
            raise BadRequestError(
                f"n is {count}, but {self._capacity} sequences can run or wait at once", param="n"
            )
        if limit is None or share.num_admitted + count <= limit:
            return
        rule = f"this key may have {limit} running or waiting at once (max_sequences)"
        count += sum(each.count for each in share.tickets if each.request_id == request.id)
        if count > limit:  # so it is not worth a retry
            message = f"the request needs {count} sequences or more, but {rule}"
            raise BadRequestError(message, param="n", code="limit_exceeded")
        message = f"{share.num_admitted} sequences are open, and {rule}"
        raise OverloadedError(message, code="sequence_limit")

    def _make_room(self, share: Share, count: int) -> None:
        """Evict requests of callers that hold more than this one would, or refuse this one."""
        level = share.level(share.num_admitted + count)
        # A flood is a caller that holds more of the queue, for its weight, than this one would.
        floods = [
            other for other in self._shares.values() if other.level(other.num_admitted) > level
        ]
        floods.sort(key=lambda other: other.level(other.num_admitted), reverse=True)
        num_lacking = self._num_admitted + count - self._capacity
        spare: list[Ticket] = []
        for ticket in (ticket for flood in floods for ticket in _evictable_tickets(flood, level)):
            spare.append(ticket)
            num_lacking -= ticket.count
            if num_lacking <= 0:
                for each in spare:
                    self._evict(each)
                return
        # A request that has begun is never thrown away. Beside such a flood, a newcomer is let in
        # over the limit, and the flood's later requests are refused until the count is back.
        is_flooded = bool(floods) and (
            self._has_tenants or floods[0].num_admitted >= self._capacity
        )
        has_room = self._num_admitted + count <= self._capacity + self._max_running
        if share.tickets or not (is_flooded and has_room):
            raise OverloadedError(
                f"the queue is full: at most {self._capacity} sequences may run or wait"
            )

    def _evict(self, ticket: Ticket) -> None:
        ticket.is_evicted = True
        for lease in [lease for lease in ticket.share.waiting if lease.ticket is ticket]:
            self.places.withdraw(lease)
        self._remove(ticket)
        if not ticket.deadline.expired():
            ticket.deadline.reschedule(0)

    def _why_it_ended(self, ticket: Ticket) -> OverloadedError:
        if ticket.is_evicted:
            return OverloadedError("the queue is full, and this key held more than its share of it")
        return OverloadedError(
            f"the request waited {self._max_seconds:g} s for its turn "
            "(TOKENLINE_MAX_QUEUE_SECONDS)",
            code="queue_timeout",
        )

    def _add(self, ticket: Ticket) -> None:
        share = self._shares[ticket.share.id] = ticket.share
        share.tickets[ticket] = None
        share.num_admitted += ticket.count
        self._num_admitted += ticket.count

    def _remove(self, ticket: Ticket) -> None:
        share = ticket.share
        if ticket in share.tickets:
            del share.tickets[ticket]
            share.num_admitted -= ticket.count
            self._num_admitted -= ticket.count
            if not share.tickets:
                del self._shares[share.id]


def _evictable_tickets(flood: Share, level: float) -> list[Ticket]:
    """Return its newest requests that have not begun, as many as leave it at `level` or above."""
    begun = {ticket.request_id for ticket in flood.tickets if ticket.has_begun}
    spare, num_left = [], flood.num_admitted
    for ticket in reversed(flood.tickets):
        if ticket.request_id not in begun and flood.level(num_left - ticket.count) >= level:
            spare.append(ticket)
            num_left -= ticket.count
    return spare
