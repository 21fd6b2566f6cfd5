"""A toy drafts for a toy, on a clock that their steps advance."""

import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest

from runners.pytorch.loop import batcher, draft_model
from runners.pytorch.loop.memory import make_caches
from tests.runners.pytorch.loop.test_caches import run_right
from tests.runners.pytorch.loop.test_scheduler import fail, job
from tests.support.grammars import json_grammar
from tests.support.toy import END, VOCABULARY, Rig, ToyDevice, ToyModel, greedy, noise, prompt
from tokenline.contract import RunnerConfig, Sampling


def large(history, adapter=None):
    return 4 * noise(history) + (8 * noise(history, adapter) if adapter else 0)


def small(history, adapter=None):
    return 4 * noise(history) + 0.4 * noise(history, "small")


@pytest.fixture
def make_rig(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    for module in batcher, draft_model:
        monkeypatch.setattr(module, "time", clock)

    def timed(model, size):
        def tick(spans):  # bound by memory up to five rows, and then by arithmetic
            seconds = size * max(1, sum(len(span.token_ids) for span in spans) / 5)
            clock.now += seconds
            model.seconds += seconds

        model.before_step, model.seconds = tick, 0.0
        return model

    def make(model=None, draft=None, size=0.1, **options):
        model, draft = timed(model or ToyModel(large), 1), timed(draft or ToyModel(small), size)
        rig = Rig(model, draft=draft, **{"speculative_tokens": 8, **options})
        rig.draft = draft
        return rig

    return make


def seconds(rig):
    return rig.model.seconds + rig.draft.seconds


@pytest.mark.parametrize("toy", [ToyModel, ToyDevice])
@pytest.mark.parametrize("kind", [{}, {"window": 40}, {"window": 40, "has_pages": False}])
def test_a_batch_takes_fewer_steps_for_the_same_output(make_rig, toy, kind):
    rig = make_rig(toy(large, **kind), ToyModel(small, window=kind.get("window", 0)))
    run_right(rig, job(20, 80), job(45, 80, seed=1))
    assert len(rig.model.steps) < 50 and max(map(len, rig.draft.steps)) == 2


@pytest.mark.parametrize(
    ("options", "schema"),
    [
        ({"temperature": 2, "top_p": 0.9, "top_k": 50}, None),
        ({"repetition_penalty": 1.5, "frequency_penalty": 2, "min_tokens": 60}, None),
        ({}, {"type": "string", "minLength": 100}),
    ],
)
def test_drafts_follow_the_seed_penalties_and_grammar_and_change_nothing(make_rig, options, schema):
    sampled = dataclasses.replace(
        job(20, 80),
        sampling=Sampling(seed=1, logprobs=2, **options),
        end_ids=frozenset({END}),
        grammar=schema and json_grammar(schema, VOCABULARY),
    )
    plain, drafting = make_rig(speculative_tokens=0), make_rig()
    (expected,), (task,) = plain.run(sampled), drafting.run(sampled)
    assert drafting.ids(task) == plain.ids(expected)
    assert drafting.logprobs(task) == plain.logprobs(expected)
    assert seconds(drafting) < seconds(plain) / 1.4


@pytest.mark.parametrize(
    ("size", "num_jobs", "adapter"),
    [(0.1, 1, "unlike the draft"), (1.0, 1, None), (0.1, 6, None), (0.1, 12, None)],
)
def test_drafting_that_does_not_pay_costs_little(make_rig, size, num_jobs, adapter):
    jobs = [job(10, 100, seed, adapter) for seed in range(num_jobs)]
    plain, drafting = make_rig(speculative_tokens=0), make_rig(size=size)
    plain.run(*jobs), drafting.run(*jobs)
    assert seconds(drafting) < 1.12 * seconds(plain)


def test_the_draft_model_catches_up_in_chunks_and_reads_a_shared_prefix_once(make_rig):
    rig = make_rig()
    run_right(rig, *(job(5, 60, seed, prefix=prompt(600, 9)) for seed in range(2)))
    run_right(rig, job(5, 20, 3, prefix=prompt(600, 9)))
    spans = [span for spans in rig.draft.steps for span in spans]
    assert max(len(span.token_ids) for span in spans) <= draft_model.CATCH_UP_TOKENS + 1
    assert sum(len(span.token_ids) for span in spans if span.start < 576) < 650


def test_a_draft_model_that_fails_or_is_too_short_fails_no_job(make_rig):
    rig = make_rig(draft=ToyModel(small, context=40))
    run_right(rig, job(20, 40))
    assert max(span.start + len(span.token_ids) for (span,) in rig.draft.steps) <= 40
    rig.draft.before_step = fail
    run_right(rig, job(9, 20, seed=1))
    run_right(make_rig(draft=ToyModel(lambda *_: np.full(300, np.nan))), job(9, 20))


@pytest.mark.parametrize("seed", range(3))
def test_the_drafts_cache_stays_right_through_turns_cancels_and_preemptions(make_rig, seed):
    rng = random.Random(seed)
    rig = make_rig(num_pages=9, headroom_tokens=0, max_running=3)
    read, wrong = rig.draft._read, []

    def checked(span):
        known = rig.model.tokens_of(span.sequence_id)
        history = read(span)
        wrong.extend(a for a, b in zip(history, known, strict=False) if a != b)
        return history

    rig.draft._read = checked
    tasks, lost = [], set()
    for _ in range(200):
        if rng.random() < 0.1:
            prefix = rng.choice(tasks[-4:]).token_ids[: rng.choice([0, 70, 120])] if tasks else []
            shape = rng.randint(1, 30), rng.randint(0, 90), rng.randrange(3)
            tasks.append(rig.add(job(*shape, rng.choice([None, None, "a"]), prefix)))
        if tasks and rng.random() < 0.02:
            lost.add(cancelled := rng.choice(tasks))
            rig.scheduler.end(cancelled)
        rig.step()
    rig.run()
    assert rig.num_preemptions and not wrong and rig.batcher.drafter._model
    assert all(rig.ids(task) == greedy(task.job, large) for task in set(tasks) - lost)


def test_both_models_pages_come_out_of_one_budget():
    model, draft = ToyModel(context=64), ToyModel()
    make_caches(model, RunnerConfig(model="", kv_cache_bytes=5120), draft)
    assert model.slots.nbytes == draft.slots.nbytes == 2560
