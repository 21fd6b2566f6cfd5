"""Threads that run a plan together, outside the GIL.

A plan is a list of phases. A phase is kernels and a number of independent items, which threads
claim through a counter; the next phase starts when all are done. No thread is waited for unless it
holds an item, so one that wakes late or loses its core to the event loop costs little.
Between plans the workers sleep in a read from a pipe.
"""

import os
import platform
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from .arena import Arena
from .cache import compiled
from .native import WORD, Count, Record, address_of, call, helper, primitive, read, words

# A kernel takes the address of its operands, a range of items, and its thread's scratch memory.
Kernel = Callable[[int, int, int, int], None]

SPINS = 200  # looks at a counter before the core is offered to other threads
COUNTER_BYTES = 128  # per phase: a cache line for items claimed, and one for items done
# The pool's shared words, by byte offset.
PHASES, NUM_PHASES, COUNTERS, IS_OPEN, IS_CLOSED, BUSY_WORKERS, WAKE_BYTES = (
    0,
    8,
    16,
    24,
    32,
    64,
    128,
)

_read: Any = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write: Any = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
_yield = types.ExternalFunction("sched_yield", types.int32())


class Call(NamedTuple):
    """A kernel, and the record of its operands."""

    kernel: Kernel
    operands: Record


class Phase(NamedTuple):
    """Items that need no order among them. Each goes through all the calls, in turn."""

    calls: list[Call]
    units: Count  # an earlier phase may set it, but no later one may change it
    times: int = 1  # there are this many items for each that `units` holds
    is_uneven: bool = False  # items differ in cost, so they are claimed one by one


class _Call(NamedTuple):
    kernel: int
    operands: int


class _Entry(NamedTuple):
    calls: int
    num_calls: int
    units: Count
    times: int
    is_uneven: bool


class Plan:
    """Phases, compiled and laid out for the threads."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        arena = self._arena = Arena(1 << 20)
        entries = []
        for phase in phases:
            calls = [
                _Call(compiled(c.kernel).address, arena.table(c.operands)) for c in phase.calls
            ]
            entries.append(_Entry(arena.table(*calls), len(calls), *phase[1:]))
        counters = arena.take(len(phases) * COUNTER_BYTES, np.uint8)
        self.arguments = arena.table(*entries), len(phases), address_of(counters)


class ThreadPool:
    """The calling thread and `threads - 1` workers. One plan runs at a time."""

    def __init__(self, threads: int, scratch_bytes: int) -> None:
        self.threads = threads
        arena = Arena()
        shared = arena.take(WAKE_BYTES + threads, np.uint8)
        scratches = [address_of(arena.take(scratch_bytes, np.uint8)) for _ in range(threads)]
        wake_reader, wake_writer = os.pipe()
        self._run_plan, worker_loop = compiled(run_plan).ctypes, compiled(run_worker).ctypes
        self._arguments = address_of(shared), threads, scratches[0], wake_writer
        workers = [
            threading.Thread(
                target=worker_loop,
                args=(address_of(shared), threads, scratch, wake_reader),
                name="tokenline-kernels",
                daemon=True,
            )
            for scratch in scratches[1:]
        ]
        for worker in workers:
            worker.start()
        lock = self._lock = threading.Lock()

        def stop_workers(_memory: Arena) -> None:
            with lock:
                shared[IS_CLOSED] = 1
                os.write(wake_writer, bytes(threads))
                for worker in workers:
                    worker.join()
                os.close(wake_reader)
                os.close(wake_writer)

        self.close = weakref.finalize(self, stop_workers, arena)
        self.close.atexit = False  # it would wait for a step that hangs

    def run(self, plan: Plan) -> None:
        with self._lock:
            if not self.close.alive:
                raise RuntimeError("the model is closed")
            self._run_plan(*self._arguments, *plan.arguments)


@primitive
def _atomic_load(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], WORD.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), generate


@primitive
def _atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add atomically, and return the old value."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], WORD.as_pointer())
        return builder.atomic_rmw("add", word, args[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@primitive
def _pause(_: Any) -> Any:
    """Leave the core's units to its other hardware thread for a moment."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        if platform.machine() == "x86_64":
            kind = ir.FunctionType(ir.VoidType(), [])
            pause = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause")
            builder.call(pause, [])
        return context.get_dummy_value()

    return types.void(), generate


@helper
def _wait_for(counter: int, value: int) -> None:
    looks = 0
    while _atomic_load(counter) != value:
        _pause()
        looks += 1
        if looks > SPINS:
            _yield()


@helper
def _run_items(phase: _Entry, first: int, last: int, scratch: int) -> None:
    # With several calls, one item at a time: it stays in the L1 cache from each call to the next.
    size = last - first if phase.num_calls == 1 else 1
    for item in range(first, last, size):
        for index in range(phase.num_calls):
            step = read(_Call, phase.calls, index)
            call(step.kernel, (step.operands, item, item + size, scratch))


@helper
def _work_on_plan(shared: int, threads: int, scratch: int) -> None:
    for index in range(_atomic_load(shared + NUM_PHASES)):
        phase = read(_Entry, _atomic_load(shared + PHASES), index)
        total = _atomic_load(phase.units) * phase.times
        if total == 0:
            continue
        claimed = _atomic_load(shared + COUNTERS) + index * COUNTER_BYTES
        done = claimed + COUNTER_BYTES // 2
        while _atomic_load(claimed) < total:
            # Long runs first, for the prefetcher; short ones last, so that all end together.
            size = (
                1
                if phase.is_uneven
                else max(1, 2 * (total - _atomic_load(claimed)) // (3 * threads))
            )
            first = _atomic_add(claimed, size)
            last = min(first + size, total)
            if first < last:
                _run_items(phase, first, last, scratch)
                _atomic_add(done, last - first)
        _wait_for(done, total)


def run_plan(
    shared: int,
    threads: int,
    scratch: int,
    wake_writer: int,
    phases: int,
    count: int,
    counters: int,
) -> None:
    """Wake the workers, work beside them, and return when every phase is done."""
    for line in range(2 * count):
        words(counters + line * COUNTER_BYTES // 2)[0] = 0
    words(shared + PHASES)[0] = phases
    words(shared + NUM_PHASES)[0] = count
    words(shared + COUNTERS)[0] = counters
    _atomic_add(shared + IS_OPEN, 1)
    _write(wake_writer, shared + WAKE_BYTES, threads - 1)
    _work_on_plan(shared, threads, scratch)
    # A worker counts itself as busy before it checks that the plan is open, so none is missed.
    _atomic_add(shared + IS_OPEN, -1)
    _wait_for(shared + BUSY_WORKERS, 0)


def run_worker(shared: int, threads: int, scratch: int, wake_reader: int) -> None:
    """Sleep until woken, help with the open plan, and repeat until the pool is closed."""
    while not _atomic_load(shared + IS_CLOSED):
        _read(wake_reader, shared + WAKE_BYTES, 1)
        _atomic_add(shared + BUSY_WORKERS, 1)
        if _atomic_load(shared + IS_OPEN):
            _work_on_plan(shared, threads, scratch)
        _atomic_add(shared + BUSY_WORKERS, -1)
