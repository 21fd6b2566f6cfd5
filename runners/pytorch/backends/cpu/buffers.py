"""The buffers that pass results between kernels. Each is used again once nothing will read it."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ...graph import Graph
from ...ops import Op
from .arena import Arena
from .native import Buffer, round_up


@dataclass
class _Lease:
    buffer: Buffer
    shape: tuple[int, int]
    reads_left: int = 0


class Buffers:
    """Where each operation's result lies, while a graph is turned into kernels in order.

    A buffer keeps its shape for life, so a row of it is only ever touched as that row.
    """

    def __init__(self, graph: Graph, arena: Arena, columns: int) -> None:
        self._arena, self._columns = arena, columns
        self._reads = Counter(source for op in graph.ops for source in op.inputs)
        self._free: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        self._leases: list[_Lease] = []
        self._results: dict[Op, Buffer] = {}
        self._lease_of: dict[Op, _Lease] = {}

    def __getitem__(self, op: Op) -> Buffer:
        return self._results[op]

    def __contains__(self, op: Op) -> bool:
        return op in self._results

    def take(self, rows: int, width: int) -> Buffer:
        """Whole panels wide. It lasts until `finish`, unless a result is placed in it."""
        shape = rows, round_up(width, self._columns)
        free = self._free[shape]
        self._leases.append(
            _Lease(free.pop() if free else Buffer.of(self._arena.buffer(*shape)), shape)
        )
        return self._leases[-1].buffer

    def place(self, op: Op, buffer: Buffer, column: int = 0) -> Buffer:
        """Say that a result lies in a buffer from `take`."""
        lease = next(lease for lease in self._leases if lease.buffer == buffer)
        return self._place(op, lease, buffer, column)

    def view(self, op: Op, source: Op, column: int) -> None:
        """Say that a result is some columns of another."""
        self._place(op, self._lease_of[source], self[source], column)

    def finish(self, op: Op) -> None:
        """The operation's kernels are in the plan, so it has read its inputs."""
        for source in op.inputs:
            if source in self._lease_of:
                self._lease_of[source].reads_left -= 1
        for lease in self._leases:
            if not lease.reads_left:
                self._free[lease.shape].append(lease.buffer)
        self._leases = [lease for lease in self._leases if lease.reads_left]

    def _place(self, op: Op, lease: _Lease, buffer: Buffer, column: int) -> Buffer:
        lease.reads_left += self._reads[op]
        self._lease_of[op], self._results[op] = lease, buffer.from_column(column)
        return self._results[op]
