import dataclasses
import functools
import random

import numpy as np
import pytest

from runners.pytorch.model import PAGE_TOKENS
from tests.support.grammars import json_grammar
from tests.support.toy import VOCABULARY, Rig, ToyModel, copier, greedy, noise, prompt
from tokenline.contract import Job, Sampling
from tokenline.errors import AdapterError, TokenlineError


def job(length, max_tokens=4, seed=0, adapter=None, prefix=(), **sampling):
    return Job(
        prompt_ids=[*prefix, *prompt(length, seed)],
        max_tokens=max_tokens,
        adapter=adapter,
        sampling=Sampling(**{"temperature": 0, **sampling}),
    )


def fail(spans):
    raise RuntimeError("/secret/path")


def test_a_job_joins_a_running_batch_and_each_gets_its_own_output():
    rig = Rig()
    first = rig.add(job(10, 20))
    rig.step()
    (second,) = rig.run(job(45, 5, seed=1, adapter="a"))
    assert len(rig.model.steps) == 20
    for task in first, second:
        assert rig.ids(task) == greedy(task.job)
        reasons = [step.finish_reason for step in rig.outcomes[task]]
        assert reasons == [None] * (task.job.max_tokens - 1) + ["length"]


def test_an_end_id_is_the_last_id_even_at_max_tokens():
    expected = greedy(job(10, 3))
    rig = Rig()
    ended = [
        Job(**{**vars(job(10, limit)), "end_ids": frozenset(expected[-1:])}) for limit in (3, 9)
    ]
    for task in rig.run(*ended):
        assert rig.ids(task) == expected
        assert rig.outcomes[task][-1].finish_reason == "stop"


def test_no_more_than_max_running_run_at_once_and_in_order_of_arrival():
    rig = Rig(max_running=2)
    tasks = rig.run(*(job(5, seed=seed) for seed in range(5)))
    assert max(map(len, rig.model.steps)) == 2
    assert list(rig.outcomes) == tasks


@pytest.mark.parametrize(("length", "cached"), [(31, 0), (32, 0), (33, 32), (64, 32), (100, 96)])
def test_a_repeated_prompt_comes_from_the_cache_but_for_its_last_token(length, cached):
    rig = Rig()
    rig.run(job(length))
    (again,) = rig.run(job(length))
    assert [step.cached_tokens for step in rig.outcomes[again]] == [cached, 0, 0, 0]
    assert rig.ids(again) == greedy(again.job)


def test_a_reply_is_cached_for_the_next_turn():
    rig = Rig()
    (first,) = rig.run(job(10, 60))
    (second,) = rig.run(job(5, prefix=first.token_ids))
    assert second.cached_tokens == 64
    assert rig.ids(second) == greedy(second.job)


def test_a_page_is_shared_only_under_the_same_adapter_and_after_the_same_tokens():
    rig = Rig()
    rig.run(job(70, adapter="a"), job(40, seed=1, adapter="a"))
    spliced = job(70, adapter="a").prompt_ids[32:]
    tasks = rig.run(
        job(70),
        job(70, adapter="b"),
        job(0, prefix=[*prompt(40, seed=1)[:32], *spliced], adapter="a"),
        job(70, adapter="a"),
    )
    assert [task.cached_tokens for task in tasks] == [0, 0, 32, 64]


@pytest.mark.parametrize("length", [100, 2020])
def test_jobs_that_arrive_together_compute_their_shared_prefix_once(length):
    rig = Rig(num_pages=80)
    tasks = rig.run(*[job(length, 1)] * 8)
    assert rig.model.num_tokens_run == length + 7 * (length % PAGE_TOKENS)
    assert all(rig.ids(task) == greedy(task.job) for task in tasks)


def test_idle_prefixes_are_evicted_oldest_first_and_from_their_ends():
    rig = Rig(num_pages=8)
    for seed in range(3):
        rig.run(job(97, 1, seed))
    kept = [rig.pool.find(rig.add(job(97, 1, seed)).page_keys(0, 3)) for seed in range(3)]
    assert [len(pages) for pages in kept] == [1, 3, 3]


def test_a_large_pool_is_touched_no_further_than_the_work_and_the_idle_limit_need():
    rig = Rig(num_pages=1000, idle_limit=5)
    for seed in range(20):
        rig.run(job(100, 2, seed))
    assert rig.pool.num_touched <= 4 + 5 + 1


@pytest.mark.parametrize("kind", [{}, {"paged": False}, {"is_encoder_decoder": True}])
def test_preemption_changes_neither_greedy_nor_seeded_output(kind):
    jobs = [job(30, 70, seed) for seed in range(3)]
    options = {"temperature": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    jobs.append(Job(prompt_ids=prompt(30, 9), max_tokens=70, sampling=Sampling(seed=5, **options)))
    rig, roomy = Rig(ToyModel(**kind), num_pages=5, headroom_tokens=0), Rig()
    *tasks, seeded = rig.run(*jobs)
    assert rig.num_preemptions >= 3
    assert all(rig.ids(task) == greedy(task.job) for task in tasks)
    assert rig.ids(seeded) == roomy.ids(*roomy.run(jobs[-1]))
    assert not rig.model.caches


def test_a_job_that_is_given_its_earlier_output_goes_on_as_if_never_stopped():
    options = Sampling(seed=3, top_p=0.8, frequency_penalty=1, min_tokens=25)
    grammar = json_grammar({"type": "string", "minLength": 20}, VOCABULARY)
    whole = dataclasses.replace(job(9, 40), sampling=options, grammar=grammar)
    rig = Rig()
    expected = rig.ids(*rig.run(whole))
    assert rig.ids(*rig.run(dataclasses.replace(whole, output_ids=expected[:15]))) == expected[15:]


def test_a_crowd_on_a_small_pool_queues_and_computes_nothing_twice():
    rig = Rig(num_pages=24)
    rig.run(*(job(64, 64, seed) for seed in range(30)))
    assert rig.model.num_tokens_run == 30 * 127
    assert max(map(len, rig.model.steps)) == 6


def test_an_encoder_gets_its_whole_prompt_at_once_and_shares_none_of_it():
    rig = Rig(ToyModel(is_encoder_decoder=True), speculative_tokens=4)
    rig.run(job(1500), job(1500))
    spans = [span for spans in rig.model.steps for span in spans]
    assert sorted(len(span.token_ids) for span in spans) == [1] * 6 + [1500] * 2
    assert {span.prompt_length for span in spans} == {1500}


@pytest.mark.parametrize("attention_tokens", [500, 2000, 1e9])
def test_no_step_takes_a_tenth_of_a_long_prompts_work_and_streams_are_in_each(attention_tokens):
    rig = Rig(num_pages=200)
    stream = rig.add(job(5, 100))
    rig.step()
    (long,) = rig.run(job(4000, 1, seed=1))
    chunks = [span for spans in rig.model.steps for span in spans if span.sequence_id == long.id]
    work = [
        sum(1 + (span.start + i) / attention_tokens for i in range(len(span.token_ids)))
        for span in chunks
    ]
    assert max(work) < sum(work) / 10
    assert len(chunks) < 25
    assert len(rig.model.steps) == len(rig.ids(stream)) == 100
    assert rig.ids(long) == greedy(long.job)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(num_pages=200)
    long = rig.add(job(4000))
    rig.step()
    short = rig.add(job(50, seed=1))
    rig.step()
    assert rig.outcomes[short] and not rig.outcomes[long]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_come_a_few_rows_at_a_time_and_never_from_the_cache(max_tokens):
    rig = Rig()
    rig.run(job(700))
    (task,) = rig.run(job(700, max_tokens, prompt_logprobs=1))
    assert max(span.num_logits for spans in rig.model.steps for span in spans) <= 256
    first, *rest = rig.outcomes[task]
    assert first.prompt_logprobs[0] is None and len(first.prompt_logprobs) == 700
    ids = task.job.prompt_ids
    for position, entry in enumerate(first.prompt_logprobs[1:], 1):
        logits = noise(ids[:position])
        assert entry.logprob == pytest.approx(
            logits[ids[position]] - np.logaddexp.reduce(logits), abs=1e-4
        )
        assert [token for token, _ in entry.top] == [logits.argmax()]
    assert rig.ids(task) == greedy(task.job)
    assert rig.outcomes[task][-1].finish_reason == "length"
    assert all(step.prompt_logprobs is None for step in rest)


def test_a_failed_step_ends_its_batch_and_leaves_no_unwritten_page_in_the_cache():
    rig = Rig(max_running=2)
    failed, queued = [rig.add(job(100)), rig.add(job(100))], rig.add(job(100))
    rig.model.before_step = fail
    rig.step()
    assert not rig.pool.holders and not rig.pool.cached
    for task in failed:
        (error,) = rig.outcomes[task]
        assert isinstance(error, TokenlineError) and "secret" not in error.message
    rig.model.before_step = lambda spans: None
    rig.run()
    assert rig.ids(queued) == greedy(queued.job)


def test_a_job_whose_sampling_fails_ends_alone():
    def logits_after(history, adapter):
        return noise(history) * (np.nan if adapter == "broken" else 1)

    rig = Rig(ToyModel(logits_after))
    *failed, good = rig.run(job(9, adapter="broken"), job(9, logit_bias={10**6: 1}), job(9))
    assert [[type(error) for error in rig.outcomes[task]] for task in failed] == [
        [AdapterError],
        [TokenlineError],
    ]
    assert rig.ids(good) == greedy(good.job)


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_cancels_and_failures_leave_every_output_and_page_right(seed):
    rng = random.Random(seed)
    logits_after = functools.partial(copier, lean=7.0)
    rig = Rig(
        ToyModel(logits_after, paged=seed > 0),
        num_pages=9,
        idle_limit=rng.choice([None, 2]),
        headroom_tokens=0,
        work_beside_streams=40,
        work_alone=64,
        speculative_tokens=3 * (seed % 2),
    )
    tasks, lost = [], set()
    for _ in range(500):
        if rng.random() < 0.1:
            shape = rng.randint(1, 30), rng.randint(0, 70), rng.randrange(3)
            prefix = prompt(rng.choice([0, 40, 64, 100]), seed=7)
            adapter, scoring = rng.choice([None, "a"]), rng.choice([None, None, 0])
            tasks.append(rig.add(job(*shape, adapter, prefix, prompt_logprobs=scoring)))
        if tasks and rng.random() < 0.03:
            lost.add(cancelled := rng.choice(tasks))
            rig.scheduler.end(cancelled)
        rig.model.before_step = fail if rng.random() < 0.005 else lambda spans: None
        rig.step()
    rig.model.before_step = lambda spans: None
    rig.run()

    assert rig.num_preemptions
    for task in set(tasks) - lost:
        if not isinstance(rig.outcomes[task][-1], TokenlineError):
            assert rig.ids(task) == greedy(task.job, logits_after)
            scored = rig.outcomes[task][0].prompt_logprobs
            assert scored is None or len(scored) == task.prompt_length
