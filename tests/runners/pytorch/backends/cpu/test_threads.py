import threading
import time
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from runners.pytorch.backends.cpu.native import address_of, read, words
from runners.pytorch.backends.cpu.threads import Call, Phase, Plan, ThreadPool


class Shift(NamedTuple):
    source: int
    target: int
    size: int


def shift(operands, first, last, _scratch):
    """Adds to each cell its mirror in the source, which another thread may have written."""
    op = read(Shift, operands, 0)
    for i in range(first, last):
        words(op.target)[i] += words(op.source)[op.size - 1 - i] + 1


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "tokenline-kernels"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The cache's fingerprint does not cover a kernel that lives in a test."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_each_item_runs_once_and_after_the_whole_phase_before(threads):
    cells, count = np.zeros((41, 1001), np.int64), np.array([143])
    steps = [Shift(address_of(cells[i]), address_of(cells[i + 1]), 1001) for i in range(40)]
    calls = [[Call(shift, step)] for step in steps]
    plan = Plan([Phase(call, address_of(count), 7, i % 2) for i, call in enumerate(calls)])
    pool = ThreadPool(threads, 64)
    for _ in range(20):
        cells[:] = 0
        pool.run(plan)
        assert (cells == np.arange(41)[:, None]).all()
    pool.close()


def test_workers_sleep_when_idle_and_end_with_the_pool():
    before = workers()
    pool, plan = ThreadPool(3, 64), Plan([])
    pool.run(plan)
    own = workers() - before
    assert len(own) == 2
    for worker in own if psutil.LINUX else ():
        deadline = time.monotonic() + 60
        while psutil.Process(worker.native_id).status() != psutil.STATUS_SLEEPING:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    pool.close()
    assert not workers() & own
    with pytest.raises(RuntimeError, match="closed"):
        pool.run(plan)
