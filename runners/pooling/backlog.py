"""The jobs that wait, and which of them make the next batch. It holds no tensors and no lock."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenline.pooling_contract import PoolingJob, Vector


@dataclass(eq=False)
class PoolCall:
    """The jobs of one request, which share a caller. Cancelling `result` drops those that wait."""

    jobs: Sequence[PoolingJob]
    result: Future[list[Vector]] = field(default_factory=Future)
    vectors: list[Vector] = field(default_factory=list)  # of the jobs that have run, in order
    num_taken: int = 0


class Taken(NamedTuple):
    """A job in a batch, and the call that its vector goes to."""

    call: PoolCall
    job: PoolingJob


@dataclass
class _Caller:
    served: float  # tokens, divided by its weight
    calls: deque[PoolCall] = field(default_factory=deque)


class Backlog:
    """The least served caller goes first. Its calls take turns, so a query passes a bulk job."""

    def __init__(self) -> None:
        self._callers: dict[str, _Caller] = {}

    @property
    def calls(self) -> list[PoolCall]:
        waiting = (call for caller in self._callers.values() for call in caller.calls)
        return [call for call in waiting if not call.result.done()]

    def add(self, call: PoolCall) -> None:
        # A newcomer starts level with the least served, so nobody saves up a claim by staying away.
        level = min((caller.served for caller in self._callers.values()), default=0.0)
        self._callers.setdefault(call.jobs[0].caller, _Caller(level)).calls.append(call)

    def take(self, max_tokens: int) -> list[Taken]:
        """The next batch. It has more than `max_tokens` only if it is a single job."""
        batch: list[Taken] = []
        while self._callers:
            name, caller = min(self._callers.items(), key=lambda item: item[1].served)
            call = caller.calls[0]
            if not call.result.done():
                job = call.jobs[call.num_taken]
                if batch and len(job.token_ids) > max_tokens:
                    break
                batch.append(Taken(call, job))
                call.num_taken += 1
                max_tokens -= len(job.token_ids)
                caller.served += len(job.token_ids) / job.weight
            if call.result.done() or call.num_taken == len(call.jobs):
                caller.calls.popleft()
            if not caller.calls:
                del self._callers[name]
        started = {call for call, _ in batch}
        for caller in self._callers.values():
            if caller.calls[0] in started:
                caller.calls.rotate(-1)
        return batch
