"""The thread and the event loop's side of it, on a toy model that a test can hold in a step."""

import asyncio
import contextlib
import threading

import psutil
import pytest
import torch

from runners.pytorch import watchdog
from runners.pytorch.loop import memory
from runners.pytorch.model import CacheSpec
from runners.pytorch.runner import PyTorchRunner
from tests.support.grammars import json_grammar
from tests.support.toy import VOCABULARY, ToyModel, greedy, prompt
from tokenline.contract import Adapter, Job, RunnerConfig, RunnerStatus, Sampling
from tokenline.errors import BadRequestError, StartupError, TokenlineError, UnavailableError

IDLE = RunnerStatus(ready=True, alive=True)


def job(max_tokens=5, seed=0, **fields):
    fields.setdefault("sampling", Sampling(temperature=0))
    return Job(prompt_ids=prompt(10, seed), max_tokens=max_tokens, **fields)


def make_runner(model, **config):
    return PyTorchRunner(RunnerConfig(model="", **config), lambda config: model)


@contextlib.asynccontextmanager
async def running(model, **config):
    runner = make_runner(model, kv_cache_bytes=256 * model.cache.page_bytes, **config)
    await runner.start()
    try:
        yield runner
    finally:
        await runner.stop()


def hold(model):
    """Keeps the model inside its next step until the event is set."""
    gate = threading.Event()
    model.before_step = lambda spans: gate.wait(60)
    return gate


async def ids(steps):
    return [token async for step in steps for token in step.token_ids]


def begin(runner, job):
    return asyncio.create_task(ids(runner.generate(job)))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def test_the_loop_is_woken_once_a_step_however_many_rows_it_has(monkeypatch):
    model, loop, wakes = ToyModel(), asyncio.get_running_loop(), []
    wake = loop.call_soon_threadsafe
    async with running(model) as runner:
        monkeypatch.setattr(
            loop, "call_soon_threadsafe", lambda *args, **kw: wakes.append(wake(*args, **kw))
        )
        jobs = [job(20, seed) for seed in range(16)]
        outputs = await asyncio.gather(*(begin(runner, each) for each in jobs))
        assert len(wakes) <= len(model.steps)
        assert runner.status() == IDLE
    assert outputs == [greedy(each) for each in jobs]


async def test_jobs_count_from_submission_and_a_cancel_takes_effect_before_the_next_step():
    model = ToyModel()
    gate = hold(model)
    async with running(model) as runner:
        first = begin(runner, job(999))
        await until(lambda: model.steps)
        queued = begin(runner, job(999))
        await asyncio.sleep(0)
        status = runner.status()
        assert (status.running, status.waiting, status.kv_usage) == (1, 1, 1 / 256)
        first.cancel()
        queued.cancel()
        await asyncio.wait([first, queued])
        gate.set()
        await until(lambda: runner.status() == IDLE)
    assert len(model.steps) == 1


async def test_a_job_that_nobody_reads_runs_to_its_end_and_frees_its_pages():
    async with running(ToyModel(), max_num_seqs=1) as runner:
        unread = runner.generate(job(50))
        first = await anext(unread)
        assert await begin(runner, job(seed=1)) == greedy(job(seed=1))
        assert runner.status() == IDLE
        assert [*first.token_ids, *await ids(unread)] == greedy(job(50))


async def test_the_runner_goes_on_after_a_failed_step():
    model = ToyModel()
    async with running(model) as runner:
        model.before_step = lambda spans: 1 / (len(model.steps) - 3)
        with pytest.raises(TokenlineError, match="model failed"):
            await begin(runner, job())
        assert runner.status() == IDLE
        assert await begin(runner, job()) == greedy(job())


async def test_if_the_thread_dies_jobs_end_and_the_probes_fail():
    model = ToyModel()
    model.release = lambda sequence_id: 1 / 0
    async with running(model) as runner:
        with pytest.raises(UnavailableError):
            await begin(runner, job())
        assert runner.status() == RunnerStatus(ready=False, alive=False)


async def test_stop_ends_open_jobs_refuses_new_ones_and_closes_the_model():
    model = ToyModel()
    gate = hold(model)
    async with running(model) as runner:
        open_job = begin(runner, job())
        await until(lambda: model.steps)
        stopping = asyncio.create_task(runner.stop())
        for ended in open_job, begin(runner, job()):
            with pytest.raises(UnavailableError):
                await ended
        gate.set()
        await stopping
        assert model.closed


async def test_an_adapter_loads_during_a_step_but_is_not_unloaded_under_one():
    model = ToyModel()
    gate = hold(model)
    async with running(model) as runner:
        await runner.load_adapter(Adapter(digest="a", loras={}))
        cancelled = begin(runner, job(adapter="a"))
        await until(lambda: model.steps)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        unloading = asyncio.create_task(runner.unload_adapter("a"))
        await runner.load_adapter(Adapter(digest="b", loras={}))
        assert model.adapters == {"a", "b"}
        gate.set()
        await unloading
        assert model.adapters == {"b"}


async def test_an_adapter_loads_on_one_thread_while_the_model_keeps_its_own():
    model, gate, loading, stepping = ToyModel(), threading.Event(), [], []
    load = model.load_adapter

    def slow_load(adapter):
        loading.append(torch.get_num_threads())
        gate.wait(60)
        return load(adapter)

    model.load_adapter = slow_load
    model.before_step = lambda spans: stepping.append(torch.get_num_threads())
    async with running(model) as runner:
        await begin(runner, job())
        loaded = asyncio.create_task(runner.load_adapter(Adapter(digest="a", loras={})))
        await until(lambda: loading)
        await begin(runner, job())
        gate.set()
        await loaded
    assert loading == [1]
    assert set(stepping) == {torch.get_num_threads()}


async def test_a_step_that_hangs_fails_open_jobs_with_no_probe_and_the_runner_may_recover(
    monkeypatch,
):
    monkeypatch.setattr("runners.pytorch.runner.WATCH_SECONDS", 0.01)
    model = ToyModel()
    gate = hold(model)
    async with running(model) as runner:
        await runner.load_adapter(Adapter(digest="a", loras={}))
        stuck = begin(runner, job(999))
        await until(lambda: model.steps)
        queued, unloading = begin(runner, job()), asyncio.create_task(runner.unload_adapter("a"))
        with monkeypatch.context() as patch:
            patch.setattr(watchdog, "QUIET_SECONDS", 0.01)
            await until(lambda: stuck.done() and queued.done() and unloading.done())
            for failed in stuck, queued, begin(runner, job()):
                with pytest.raises(UnavailableError, match="hangs"):
                    await failed
            await until(lambda: not runner.status().alive)
        gate.set()
        await until(lambda: runner.status() == IDLE)
        assert (len(model.steps), model.adapters) == (1, set())
        assert await begin(runner, job()) == greedy(job())


@pytest.mark.parametrize(("cpu_share", "hung_at"), [(0.001, 70), (0.5, 900)])
def test_a_step_that_uses_the_cpu_is_given_longer_than_one_that_does_not(cpu_share, hung_at):
    now = 0
    dog = watchdog.Watchdog(lambda: now, lambda: now * cpu_share)
    dog.begin()
    while not (now and dog.is_hung()):
        now += 10
    assert now == hung_at
    dog.end()
    assert not dog.is_hung()


async def test_check_refuses_what_cannot_be_honoured():
    async with running(ToyModel(is_encoder_decoder=True)) as runner:
        with pytest.raises(BadRequestError, match="logprobs"):
            await runner.check(job(sampling=Sampling(prompt_logprobs=0)))
        with pytest.raises(BadRequestError, match="schema"):
            await runner.check(job(grammar=json_grammar({"type": "colour"}, VOCABULARY)))


@pytest.mark.parametrize(
    "setting",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"vllm_args": {"enforce_eager": True}},
        {"gpu_memory_utilization": 0.5},
        {"kv_cache_bytes": 1},
        {"kv_cache_bytes": 1 << 60},
        {"max_model_len": 8192, "kv_cache_bytes": 1000},
    ],
    ids=str,
)
async def test_a_setting_that_cannot_be_honoured_stops_the_start_by_name(setting):
    runner = make_runner(ToyModel(), **setting)
    with pytest.raises(StartupError, match=f"TOKENLINE_{next(iter(setting)).upper()}"):
        await runner.start()


@pytest.mark.parametrize(("is_encoder_decoder", "context"), [(False, 128), (True, 64)])
async def test_a_small_budget_lowers_the_context_to_one_that_runs(
    is_encoder_decoder, context, caplog
):
    model = ToyModel(is_encoder_decoder=is_encoder_decoder)
    runner = make_runner(model, kv_cache_bytes=4 * model.cache.page_bytes)
    assert (await runner.start()).context_length == context
    assert "KV_CACHE_BYTES" in caplog.text
    full = Job(prompt_ids=prompt(64), max_tokens=64, sampling=Sampling(temperature=0))
    assert await begin(runner, full) == greedy(full)
    await runner.stop()


def test_the_default_budget_is_half_of_the_spare_ram_and_not_resident(monkeypatch):
    model = ToyModel(context=64)
    model.cache = CacheSpec(page_bytes=1 << 20)
    model.attach = lambda pool: setattr(model, "pool", pool)
    resident = psutil.Process().memory_info().rss
    monkeypatch.setattr(memory, "spare_ram", lambda: 400 << 20)
    assert memory.make_caches(model, RunnerConfig(model="")).caches.pages.num_pages == 200
    assert psutil.Process().memory_info().rss - resident < 50 << 20


async def test_logits_that_overflow_under_an_adapter_are_blamed_on_it():
    model = ToyModel()
    forward = model.forward
    model.forward = lambda spans: forward(spans) * float("nan")
    async with running(model) as runner:
        await runner.load_adapter(Adapter(digest="a", loras={}))
        for adapter, status in [("a", 400), (None, 500)]:
            with pytest.raises(TokenlineError, match="not finite") as caught:
                await begin(runner, job(adapter=adapter))
            assert caught.value.status == status
