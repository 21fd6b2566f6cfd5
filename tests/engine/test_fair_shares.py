"""Who runs, waits and is turned away. The test takes each step, so nothing here is timed."""

import asyncio
import contextlib
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from tests.support.fake import FakeRunner, _shared_codec
from tests.support.models import hub_folder
from tokenline.callers import ANYONE, Caller
from tokenline.contract import Sampling, Step
from tokenline.engine import Engine, places
from tokenline.errors import TokenlineError
from tokenline.events import collect
from tokenline.request import Request
from tokenline.settings import Settings
from tokenline.text.codec import Codec

FLOOD, LIGHT, THIRD = (Caller(id=name, tenant=name) for name in ("flood", "light", "third"))
FIRST_ID = 1000


class SteppedRunner(FakeRunner):
    """Each job counts up from FIRST_ID, by one token in each `step`, if it has its pages."""

    def __init__(self, continues_exactly, max_with_pages):
        super().__init__()
        self.continues_exactly, self.max_with_pages = continues_exactly, max_with_pages
        self.open = {}
        self.most_open = 0
        self.tokens = Counter()

    async def start(self):
        return replace(await super().start(), continues_exactly=self.continues_exactly)

    def status(self):
        waiting = max(len(self.open) - self.max_with_pages, 0)
        return replace(super().status(), waiting=waiting, kv_usage=float(waiting > 0))

    async def generate(self, job):
        self.jobs.append(job)
        self.open[due := asyncio.Event()] = job
        self.most_open = max(self.most_open, len(self.open))
        try:
            for count in range(len(job.output_ids) + 1, job.max_tokens + 1):
                await due.wait()
                due.clear()
                self.tokens[job.caller] += 1
                yield Step([FIRST_ID + count], "length" if count == job.max_tokens else None)
        finally:
            del self.open[due]


class Service:
    def __init__(self, engine, runner):
        self.engine, self.runner, self.tasks = engine, runner, []

    async def settle(self):
        for _ in range(12):
            await asyncio.sleep(0)

    async def ask(self, caller=ANYONE, count=1, *, max_tokens=20, prompt=(5,), **fields):
        for _ in range(count):
            request = Request(caller=caller, prompt=list(prompt), max_tokens=max_tokens, **fields)
            self.tasks.append(asyncio.create_task(collect(self.engine.stream(request))))
        await self.settle()
        return self.tasks[-count:]

    async def step(self, count=1):
        for _ in range(count):
            for due in list(self.runner.open)[: self.runner.max_with_pages]:
                due.set()
            await self.settle()

    async def finish(self):
        for _ in range(5000):
            if all(task.done() for task in self.tasks):
                return
            await self.step()
        raise AssertionError("some requests never ended")

    @property
    def running(self):
        return Counter(job.caller for job in self.runner.open.values())


@pytest.fixture
async def start(tmp_path, monkeypatch):
    async def inline(_size, work):
        return work()

    monkeypatch.setattr("tokenline.engine.engine.offload", inline)
    monkeypatch.setattr("tokenline.engine.engine.offload_unless_tiny", inline)
    (keys_file := tmp_path / "keys.toml").touch()
    services = []

    async def start(*, tenants=True, continues_exactly=True, max_with_pages=1000, **settings):
        keys = {"keys_file": keys_file} if tenants else {}
        engine = Engine(Settings(model=str(hub_folder()), **keys, **settings))
        runner = SteppedRunner(continues_exactly, max_with_pages)
        with mock.patch.object(Codec, "load", _shared_codec):
            await engine.start(runner)
        services.append(Service(engine, runner))
        return services[-1]

    yield start
    for service in services:
        await service.engine.stop()
        await asyncio.gather(*service.tasks, return_exceptions=True)
        assert service.runner.most_open <= service.engine.settings.max_num_seqs
        assert service.engine._admission.places.num_waiting == 0
        assert not service.engine._admission._shares


def assert_unbroken(task):
    for choice in task.result().choices:
        assert choice.finish_reason == "length"
        assert choice.token_ids == [FIRST_ID + 1 + i for i in range(len(choice.token_ids))]


def error_code(task):
    return task.exception().code if task.done() and task.exception() else None


@pytest.mark.parametrize("num_places", [1, 4])
async def test_a_flood_gives_a_running_place_to_a_newcomer_and_goes_on_later(start, num_places):
    service = await start(max_num_seqs=num_places)
    flood = await service.ask(FLOOD, 12)
    await service.step(3)
    (light,) = await service.ask(LIGHT, max_tokens=1)
    await service.step()
    assert light.done()
    await service.finish()
    assert [len(job.output_ids) for job in service.runner.jobs if job.output_ids] == [3]
    for task in flood:
        assert_unbroken(task)
        assert task.result().usage.completion_tokens == 20
    assert service.engine.accounts.totals["flood"][None].prompt_tokens == 12


async def test_a_caller_below_its_share_never_waits_though_it_has_used_more(start):
    service = await start(max_num_seqs=8)
    await service.ask(FLOOD, 20, max_tokens=100)
    await service.ask(LIGHT, prompt=[5] * 1000)
    await service.step()
    await service.ask(LIGHT, 2)
    assert service.running == {"flood": 5, "light": 3}


@pytest.mark.parametrize("num_places", [1, 2, 8])
async def test_two_floods_get_tokens_in_proportion_to_their_weights(start, num_places):
    service = await start(max_num_seqs=num_places)
    await service.ask(replace(FLOOD, weight=3), 25 * num_places, max_tokens=4)
    await service.ask(LIGHT, 25 * num_places, max_tokens=4)
    await service.step(96)
    tokens = service.runner.tokens
    assert tokens.total() == 96 * num_places  # no place stood empty
    assert tokens["flood"] / tokens["light"] == pytest.approx(3, rel=0.2)


async def test_prompts_count_as_use(start):
    service = await start(max_num_seqs=1)
    long = await service.ask(FLOOD, 30, prompt=[5] * 39, max_tokens=1)
    short = await service.ask(LIGHT, 60, prompt=[5] * 3, max_tokens=1)
    await service.step(44)
    assert sum(task.done() for task in long) in (4, 5)
    assert sum(task.done() for task in short) in (39, 40)


async def test_being_away_earns_no_credit(start):
    service = await start(max_num_seqs=2)
    await service.ask(FLOOD, 60, max_tokens=4)
    await service.step(40)
    await service.ask(LIGHT, 60, max_tokens=4)
    service.runner.tokens.clear()
    await service.step(24)
    assert service.runner.tokens["flood"] == pytest.approx(24, abs=5)


async def test_a_flood_gives_up_its_newest_places_in_the_queue(start):
    service = await start(max_num_seqs=2, max_queue=6)
    flood = await service.ask(FLOOD, 9)
    assert [error_code(task) for task in flood] == [None] * 8 + ["queue_full"]
    light = await service.ask(LIGHT, 5)
    await service.finish()
    assert [error_code(task) for task in flood] == [None] * 4 + ["queue_full"] * 5
    assert [error_code(task) for task in light] == [None] * 4 + ["queue_full"]
    assert service.engine.accounts.totals["flood"][None].requests == 4


async def test_the_choice_that_scores_the_prompt_keeps_its_place_until_it_has(start):
    """Or its siblings, which wait for the scores, could hold every place that it may have."""
    service = await start(max_num_seqs=1)
    await service.ask(FLOOD, n=2, sampling=Sampling(prompt_logprobs=0))
    await service.ask(LIGHT)
    assert service.running == {"flood": 1}


@pytest.mark.parametrize("tenants", [True, False])
async def test_one_request_that_fills_the_queue_neither_fails_nor_keeps_others_out(start, tenants):
    service = await start(tenants=tenants, max_num_seqs=4, max_queue=4)
    (large,) = await service.ask(FLOOD, n=8)
    await service.step()
    (small,) = await service.ask(LIGHT, max_tokens=1)
    await service.step()
    assert_unbroken(small)
    await service.finish()
    assert_unbroken(large)


async def test_without_tenants_no_request_takes_every_place(start):
    service = await start(tenants=False, max_num_seqs=8)
    large = await service.ask(n=32)
    await service.step()
    assert len(service.runner.open) == 7
    large += await service.ask(n=32)
    await service.step()
    small = await service.ask(count=3, max_tokens=1)
    await service.step()
    assert all(task.done() for task in small)
    await service.finish()
    for task in large:
        assert_unbroken(task)


async def test_without_tenants_plain_requests_run_in_order_and_are_never_stopped(start):
    service = await start(tenants=False, max_num_seqs=2)
    for token in range(10):
        await service.ask(prompt=[token], max_tokens=3)
    await service.finish()
    assert [job.prompt_ids[0] for job in service.runner.jobs] == list(range(10))


async def test_a_large_request_ends_although_new_ones_keep_coming(start):
    service = await start(tenants=False, max_num_seqs=2)
    (large,) = await service.ask(n=4, max_tokens=3)
    for _ in range(20):
        await service.ask(count=3, max_tokens=1)
        await service.step()
    assert_unbroken(large)


@pytest.mark.parametrize("sampling", [Sampling(seed=1), Sampling(frequency_penalty=1)])
async def test_jobs_that_would_change_if_stopped_leave_places_free_instead(start, sampling):
    service = await start(max_num_seqs=8, continues_exactly=False)
    await service.ask(FLOOD, 20, sampling=sampling)
    await service.step(2)
    await service.ask(LIGHT, sampling=sampling)
    assert service.running == {"flood": 7, "light": 1}
    await service.ask(THIRD)
    await service.finish()
    assert not any(job.output_ids for job in service.runner.jobs)


async def test_beside_others_a_flood_prefills_little_at_a_time(start):
    service = await start(max_num_seqs=200)
    await service.ask(FLOOD, 100, prompt=[5] * 100)
    assert service.running["flood"] == places.PREFILL_TOKENS_ALONE // 100
    await service.ask(LIGHT)
    await service.step()
    assert service.running["flood"] == places.PREFILL_TOKENS_ALONE // 100 + 2


async def test_a_flood_gives_up_its_pages_too(start):
    service = await start(max_num_seqs=16, max_with_pages=4)
    flood = await service.ask(FLOOD, 12, max_tokens=6)
    await service.step()
    (light,) = await service.ask(LIGHT, max_tokens=1)
    async with asyncio.timeout(60):
        while not service.engine.metrics.num_preempted:
            await asyncio.sleep(0.02)
    await service.step()
    assert light.done()
    await service.finish()
    for task in flood:
        assert_unbroken(task)


@pytest.mark.parametrize("seed", range(6))
async def test_any_mix_of_arrivals_and_hangups_loses_no_token_and_no_place(
    start, seed, monkeypatch
):
    monkeypatch.setattr(
        places, "REBALANCE_SECONDS", 0
    )  # in every turn of the loop, not by the clock
    rng = random.Random(seed)
    service = await start(
        tenants=seed % 3 > 0, continues_exactly=seed % 2, max_num_seqs=4, max_queue=20
    )
    callers = [FLOOD, FLOOD, replace(LIGHT, weight=3), replace(THIRD, max_sequences=5)]
    for _ in range(150):
        sampling = Sampling(seed=rng.choice([None, 1]))
        fields = {"n": rng.choice([1, 1, 2, 9]), "max_tokens": rng.randint(1, 6)}
        request = Request(caller=rng.choice(callers), prompt=[5], sampling=sampling, **fields)
        service.tasks.append(asyncio.create_task(collect(service.engine.stream(request))))
        for _ in range(rng.randrange(8)):  # events land between any two turns of the loop
            await asyncio.sleep(0)
            if rng.random() < 0.1:
                rng.choice(service.tasks[-8:]).cancel()
            for due in service.runner.open:
                if rng.random() < 0.3:
                    due.set()
    await service.finish()
    for task in service.tasks:
        with contextlib.suppress(asyncio.CancelledError):
            try:
                assert_unbroken(task)
            except TokenlineError as error:
                assert error.code in ("queue_full", "sequence_limit", "limit_exceeded")
    assert service.engine.metrics.num_preempted
    await service.ask(FLOOD, 4)
    assert len(service.runner.open) == 4
