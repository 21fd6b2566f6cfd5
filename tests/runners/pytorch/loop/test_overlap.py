"""Steps that overlap must give what steps in turn give."""

import dataclasses
import functools
import random

import numpy as np
import pytest

from runners.pytorch.loop import grammar_masks
from tests.runners.pytorch.loop.test_caches import KINDS
from tests.runners.pytorch.loop.test_scheduler import fail, job
from tests.runners.pytorch.test_runner import IDLE, ids, running
from tests.support.grammars import json_grammar
from tests.support.toy import END, VOCABULARY, Rig, ToyDevice, ToyModel, copier, greedy, noise
from tokenline.errors import AdapterError, TokenlineError

WAVERING = functools.partial(copier, lean=7.0)


def test_a_step_is_launched_before_the_last_is_collected_and_none_runs_past_max_tokens():
    rig = Rig(ToyDevice())
    (task,) = rig.run(job(10, 4))
    assert rig.model.calls == ["launch", *["launch", "collect"] * 3, "collect"]
    assert rig.ids(task) == greedy(task.job)


@pytest.mark.parametrize("speculative_tokens", [0, 3])
@pytest.mark.parametrize("slow_mask_seconds", [0, 60])
def test_every_option_gives_the_steps_of_the_host(
    speculative_tokens, slow_mask_seconds, monkeypatch
):
    monkeypatch.setattr(grammar_masks, "SLOW_MASK_SECONDS", slow_mask_seconds)
    schema = json_grammar({"type": "string", "minLength": 20}, VOCABULARY)
    ends = frozenset(range(0, 300, 10))
    jobs = [
        job(40, 40, temperature=1, top_p=0.9, logprobs=2),
        job(40, 40, frequency_penalty=0.5, repetition_penalty=1.2),
        job(300, 3, prompt_logprobs=1),
        job(5, 0, prompt_logprobs=0),
        dataclasses.replace(job(40, 60, min_tokens=30), end_ids=ends),
        dataclasses.replace(job(9, 40, temperature=1), grammar=schema, end_ids=frozenset({END})),
    ]
    for index, each in enumerate(jobs):
        jobs[index] = dataclasses.replace(each, sampling=dataclasses.replace(each.sampling, seed=1))

    def results(model):
        rig = Rig(model, speculative_tokens=speculative_tokens, cheap_rows=64)
        return [
            (
                rig.ids(task),
                [entry for step in rig.outcomes[task] for entry in step.logprobs or ()],
                rig.outcomes[task][0].prompt_logprobs,
                rig.outcomes[task][-1].finish_reason,
            )
            for task in rig.run(*jobs)
        ]

    assert results(ToyDevice(WAVERING)) == results(ToyModel(WAVERING))


def test_a_row_that_is_not_numbers_ends_its_job_alone():
    rig = Rig(ToyDevice(lambda ids, adapter: noise(ids) * (np.nan if adapter else 1)))
    broken, good = rig.run(job(9, adapter="a"), job(9))
    assert [type(error) for error in rig.outcomes[broken]] == [AdapterError]
    assert rig.ids(good) == greedy(good.job)


def test_a_failure_that_shows_late_ends_both_steps_and_empties_the_cache():
    rig = Rig(ToyDevice())
    first = rig.add(job(100, 1))
    rig.step()
    second = rig.add(job(100))
    rig.model.before_collect = lambda: fail(None)
    rig.step()
    assert not rig.pool.cached and not rig.pool.holders
    assert [type(*rig.outcomes[task]) for task in (first, second)] == [TokenlineError] * 2


@pytest.mark.parametrize("kind", [{}, *KINDS.values()], ids=["plain", *KINDS])
def test_random_turns_ends_cancels_and_preemptions_leave_every_output_right(kind):
    rng = random.Random(len(kind))
    rig = Rig(
        ToyDevice(WAVERING, rope_switch=rng.choice([None, 90]), **kind),
        num_pages=9,
        num_states=4,
        min_snapshot_tokens=32,
        headroom_tokens=0,
        work_beside_streams=40,
        work_among_callers=64,
        max_running=3,
    )
    tasks, lost, ends = [], set(), frozenset(range(0, 300, 30))
    for _ in range(200):
        if rng.random() < 0.15:
            prefix = rng.choice(tasks[-4:]).token_ids[: rng.choice([0, 70, 170])] if tasks else []
            made = job(rng.randint(1, 30), rng.randint(0, 70), rng.randrange(9), prefix=prefix)
            tasks.append(rig.add(dataclasses.replace(made, end_ids=ends, caller=rng.choice("aab"))))
        if tasks and rng.random() < 0.02:
            lost.add(cancelled := rng.choice(tasks))
            rig.scheduler.end(cancelled)
        rig.step()
    rig.run()

    assert rig.num_preemptions
    for task in set(tasks) - lost:
        whole = greedy(task.job, WAVERING)
        length = next((i + 1 for i, token in enumerate(whole) if token in ends), len(whole))
        assert rig.ids(task) == whole[:length]


def test_an_adapter_is_unloaded_only_once_the_device_is_done_with_it():
    rig = Rig(ToyDevice())
    task = rig.add(job(9, adapter="a"))
    rig.step()
    rig.scheduler.end(task)
    rig.model.unload_adapter = rig.model.calls.append
    rig.batcher.unload_adapter("a")
    rig.step()
    assert rig.model.calls == ["launch", "collect", "a"]


async def test_the_runner_collects_its_last_step_before_it_sleeps():
    async with running(ToyDevice()) as runner:
        assert await ids(runner.generate(job(10, 5))) == greedy(job(10, 5))
        assert runner.status() == IDLE
