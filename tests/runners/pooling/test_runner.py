"""Batching, turns, cancellation and failures, on a real network that runs when the test says."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from runners.pooling.load import load_model
from runners.pooling.runner import TorchPoolingRunner
from tests.runners.pooling.support import assert_close, each_alone, random_jobs, save_network
from tokenline.errors import StartupError, TokenlineError, UnavailableError
from tokenline.pooling_contract import PoolingConfig, PoolingJob

BATCH_TOKENS = 40
WAIT_SECONDS = 60


class Gated(TorchPoolingRunner):
    """It notes each batch, and holds it until `gate` is set."""

    def __init__(self, folder):
        config = PoolingConfig(model=str(folder), task="embed", dtype="float32")
        super().__init__(config, lambda: self.is_generating, self._gate)
        self.is_generating = False
        self.gate, self.batches = threading.Event(), queue.Queue()

    def _gate(self, config):
        model, info = load_model(config)
        forward = model.forward

        def held(jobs):
            self.batches.put(jobs)
            assert self.gate.wait(WAIT_SECONDS)
            return forward(jobs)

        model.forward, model.batch_tokens = held, BATCH_TOKENS
        return model, info

    async def begin(self, jobs):
        """Send a call, and wait until its first batch is held."""
        task = asyncio.create_task(self.pool(jobs))
        await asyncio.to_thread(self.batches.get, timeout=WAIT_SECONDS)
        return task

    async def queue(self, *calls):
        tasks = [asyncio.create_task(self.pool(jobs)) for jobs in calls]
        await asyncio.sleep(0)
        return tasks

    @property
    def later_batches(self):
        return list(self.batches.queue)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_network(folder, "bert")


@pytest.fixture
async def runner(saved):
    runner = Gated(saved[0])
    await runner.start()
    yield runner
    runner.gate.set()
    await runner.stop()


async def test_calls_share_a_batch_and_each_gets_its_own_vectors(runner, saved):
    runner.is_generating = True  # so the batches have rests between them
    first = await runner.begin(random_jobs([3]))
    calls = [
        random_jobs([5, 9], seed=1),
        random_jobs([2], seed=2),
        random_jobs([20, 90, 4], seed=3),
    ]
    tasks = await runner.queue(*calls)
    assert (runner.status().running, runner.status().waiting) == (1, 6)
    runner.gate.set()
    await first
    for jobs, task in zip(calls, tasks, strict=True):
        assert_close(await task, each_alone(saved[1], jobs))
    lengths = [[len(job.token_ids) for job in batch] for batch in runner.later_batches]
    assert lengths == [[5, 9, 2, 20], [90], [4]]
    assert await runner.pool([]) == []


async def test_a_query_passes_a_bulk_call(runner):
    bulk = await runner.begin(random_jobs([20] * 20))
    query = random_jobs([6], seed=1)
    tasks = await runner.queue(query)
    runner.gate.set()
    await asyncio.gather(bulk, *tasks)
    assert any(query[0] in batch for batch in runner.later_batches[:2])


async def test_callers_share_the_time_by_their_weights(runner):
    first = await runner.begin(random_jobs([3]))
    light = [random_jobs([10] * 4, caller="light") for _ in range(4)]
    tasks = await runner.queue(*light, random_jobs([10] * 16, caller="heavy", weight=3))
    runner.gate.set()
    await asyncio.gather(first, *tasks)
    callers = [job.caller for batch in runner.later_batches[:4] for job in batch]
    assert (callers.count("light"), callers.count("heavy")) == (4, 12)


async def test_cancelling_drops_the_jobs_that_have_not_run(runner, saved):
    running = await runner.begin(random_jobs([20] * 10))
    kept = random_jobs([7], seed=1)
    waiting, other = await runner.queue(random_jobs([5] * 10), kept)
    running.cancel()
    waiting.cancel()
    await asyncio.wait([running, waiting])
    assert runner.status().waiting == 1
    runner.gate.set()
    assert_close(await other, each_alone(saved[1], kept))
    assert runner.later_batches == [kept]


async def test_a_job_that_fails_takes_no_other_call_with_it(runner, saved):
    first = await runner.begin(random_jobs([3]))
    good = random_jobs([4, 5])
    failing, other = await runner.queue([PoolingJob(token_ids=[10_000]), *good], good)
    runner.gate.set()
    await first
    with pytest.raises(TokenlineError, match="failed on an input"):
        await failing
    assert_close(await other, each_alone(saved[1], good))


async def test_it_rests_as_long_as_it_worked_only_beside_a_language_model(runner, monkeypatch):
    rests = []
    clock = SimpleNamespace(monotonic=itertools.count(step=0.25).__next__)
    monkeypatch.setattr("runners.pooling.runner.time", clock)
    monkeypatch.setattr(runner, "_rest", rests.append)
    runner.gate.set()
    await runner.pool(random_jobs([BATCH_TOKENS] * 3))
    assert rests == []
    runner.is_generating = True
    await runner.pool(random_jobs([BATCH_TOKENS] * 3))
    assert rests[:2] == [0.25, 0.25]


async def test_stopping_ends_open_calls_and_the_threads(saved):
    before = set(threading.enumerate())
    runner = Gated(saved[0])
    await runner.start()
    tasks = [await runner.begin(random_jobs([3])), *await runner.queue(random_jobs([3]))]
    stopping = asyncio.create_task(runner.stop())
    for task in [*tasks, runner.pool(random_jobs([3]))]:
        with pytest.raises(UnavailableError):
            await task
    runner.gate.set()
    await stopping
    assert not runner.status().alive
    left = {thread.name for thread in set(threading.enumerate()) - before}
    assert left.isdisjoint({"pooling", "tokenline-kernels"})


async def test_other_threads_keep_their_number_of_pytorch_threads(saved):
    def count_in_a_new_thread():
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(torch.get_num_threads).result()

    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    runner = TorchPoolingRunner(PoolingConfig(model=str(saved[0]), task="embed"))
    try:
        await runner.start()
        await runner.pool(random_jobs([3]))
        assert (torch.get_num_threads(), count_in_a_new_thread()) == (3, 3)
    finally:
        await runner.stop()
        torch.set_num_threads(usual)


async def test_a_folder_with_no_model_fails_the_start(tmp_path):
    runner = TorchPoolingRunner(PoolingConfig(model=str(tmp_path), task="embed"))
    with pytest.raises(StartupError, match=tmp_path.name):
        await runner.start()
    assert not runner.status().ready
