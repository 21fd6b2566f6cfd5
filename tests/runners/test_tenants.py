"""Tenants on the real runners: a stopped reply goes on unchanged, and no prefix is shared."""

import asyncio
from contextlib import aclosing
from unittest import mock

import pytest

from tests.support.runners import eventually, prompt
from tokenline.callers import ANYONE, Caller
from tokenline.contract import Sampling
from tokenline.engine import Engine
from tokenline.engine.reasoning_limit import _token_by_token
from tokenline.events import collect
from tokenline.request import Pattern, Request
from tokenline.settings import Settings

FLOOD, LIGHT = (Caller(id=name, tenant=name) for name in ("flood", "light"))
NUM_PLACES = 3
LENGTH, HELD_AT = 24, 7


@pytest.fixture(scope="module", params=["pytorch", pytest.param("vllm", marks=pytest.mark.vllm)])
def runner(request):
    return request.getfixturevalue(f"{request.param}_runner")


@pytest.fixture(scope="module")
async def engine(runner, tiny_kit, tmp_path_factory):
    (keys_file := tmp_path_factory.mktemp("keys") / "keys.toml").touch()
    settings = Settings(
        model=str(tiny_kit.folder),
        keys_file=keys_file,
        max_num_seqs=NUM_PLACES,
        generation_config="off",
    )
    engine = Engine(settings)
    with (  # other tests share the runner
        mock.patch.object(runner, "start", return_value=runner.info),
        mock.patch.object(runner, "stop"),
    ):
        await engine.start(runner)
        yield engine
        await engine.stop()


def ask(engine, caller, ids, **fields):
    return asyncio.create_task(collect(engine.stream(Request(caller=caller, prompt=ids, **fields))))


KINDS = {
    "greedy": {"sampling": Sampling(temperature=0, repetition_penalty=1.3, logprobs=1)},
    "seeded": {"sampling": Sampling(seed=7, frequency_penalty=0.5, logprobs=1)},
    "pattern": {
        "sampling": Sampling(temperature=0),
        "pattern": Pattern("regex", "([a-z][0-9]-){99}", "regex"),
    },
}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_newcomer_overtakes_a_flood_whose_replies_do_not_change(
    engine, runner, kind, monkeypatch
):
    fields = KINDS[kind] | {"max_tokens": LENGTH, "ignore_eos": kind != "pattern"}
    (alone,) = (await ask(engine, FLOOD, prompt(40), **fields)).choices
    generate, held, is_overtaken = runner.generate, [], asyncio.Event()

    async def with_the_flood_held(job):
        """Token by token, as vLLM joins the steps that a slow reader has missed."""
        async with aclosing(generate(job)) as steps:
            count = len(job.output_ids)
            async for step in steps:
                for part in _token_by_token(step):
                    if job.caller == FLOOD.id and count == HELD_AT:
                        held.append(job)
                        await is_overtaken.wait()
                    count += 1
                    yield part

    monkeypatch.setattr(runner, "generate", with_the_flood_held)
    metrics, num_preempted = engine.metrics, engine.metrics.num_preempted
    flood = [ask(engine, FLOOD, prompt(40), **fields) for _ in range(NUM_PLACES + 1)]
    can_stop = engine.info.continues_exactly or kind == "greedy"
    await eventually(lambda: len(held) == (NUM_PLACES if can_stop else NUM_PLACES - 1))
    await ask(engine, LIGHT, prompt(9, seed=1), max_tokens=1)
    is_overtaken.set()
    assert (metrics.num_preempted > num_preempted) == can_stop
    for reply in await asyncio.gather(*flood):
        (choice,) = reply.choices
        assert (choice.token_ids, choice.text) == (alone.token_ids, alone.text)
        if alone.logprobs:
            expected = pytest.approx([entry.logprob for entry in alone.logprobs], abs=1e-3)
            assert [entry.logprob for entry in choice.logprobs] == expected


async def test_a_cached_prefix_is_shared_only_within_one_tenant_and_salt(engine):
    async def is_cached(caller, salt):
        reply = await ask(engine, caller, prompt(300, seed=77), max_tokens=1, cache_salt=salt)
        return reply.usage.cached_tokens > 0

    askers = [(FLOOD, None), (LIGHT, None), (ANYONE, None), (FLOOD, "a"), (LIGHT, "a")]
    askers += [(ANYONE, "a"), (ANYONE, "flood")]
    assert [await is_cached(*asker) for asker in askers] == [False] * len(askers)
    assert [await is_cached(*asker) for asker in askers] == [True] * len(askers)
