"""Windows, recurrent states and LongRoPE in the loop, on a toy whose logits depend on them all."""

import functools
import random
import re

import pytest

from runners.pytorch.loop import memory
from runners.pytorch.model import NO_PAGE, PAGE_TOKENS, CacheSpec
from tests.runners.pytorch.loop.test_scheduler import fail, job
from tests.support.toy import Rig, ToyModel, copier, greedy, prompt
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, TokenlineError

KINDS = {
    "window": {"window": 70},
    "only windows": {"window": 33, "has_pages": False},
    "hybrid": {"has_state": True},
    "only states": {"has_state": True, "has_pages": False},
    "all": {"window": 45, "has_state": True},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def hybrid(**options):
    return Rig(ToyModel(has_state=True), **{"num_pages": 400, **options})


def run_right(rig, *jobs):
    tasks = rig.run(*jobs)
    assert all(rig.ids(task) == greedy(task.job, rig.model.logits_after) for task in tasks)
    return tasks


def test_a_long_sequence_holds_a_window_and_a_chunk():
    rig = Rig(ToyModel(window=70), num_pages=200, idle_limit=0, work_alone=128)
    held = []
    rig.model.before_step = lambda spans: held.append(len(rig.caches.windows.pool.holders))
    run_right(rig, job(2000, 100))
    assert max(held) <= 5 + 128 // PAGE_TOKENS and held[-1] <= 5
    assert rig.caches.windows.pool.num_touched < 20


def test_a_hit_needs_only_the_window_pages_that_its_next_token_sees():
    rig = Rig(ToyModel(window=40))
    (first,) = rig.run(job(330, 1))
    for key in first.page_keys(0, 8):
        rig.caches.windows.pool.discard(key)
    assert run_right(rig, job(330))[0].cached_tokens == 320
    rig.caches.windows.pool.discard(first.key_at(288))
    assert run_right(rig, job(330))[0].cached_tokens == 0


@each_kind
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_an_agents_turn_reuses_its_last_under_the_default_idle_limits(
    kind, keeps_reply, monkeypatch
):
    monkeypatch.setattr(memory, "IDLE_BYTES", 0)  # as with a large model
    monkeypatch.setattr(memory, "IDLE_TOKENS", 512)
    rig = Rig(ToyModel(**kind), config=RunnerConfig(model="", max_num_seqs=4))
    (last,) = rig.run(job(2018, 610))
    for turn in 1, 2:
        rig.run(job(200, 2, seed=10 + turn))  # such as a request for a title
        # A template rewrites the last tokens of the reply, or drops it with the prompt's last.
        kept = last.token_ids[: -6 if keeps_reply else last.prompt_length - 4]
        (last,) = run_right(rig, job(150, 40, turn, prefix=kept))
        assert len(kept) - 40 <= last.cached_tokens <= len(kept)


def test_a_long_reply_and_other_requests_do_not_age_a_running_tasks_snapshot():
    rig = hybrid(idle_limit=5)
    rig.pool.idle_limit = 400
    long = rig.add(job(300, 200))
    for step in range(210):
        if step % 20 == 0:
            rig.add(job(150, 1, seed=step + 1))
        rig.step()
    assert run_right(rig, job(50, prefix=long.token_ids[:298]))[0].cached_tokens == 288


def test_a_reply_keeps_one_rolling_snapshot_and_a_short_request_none():
    rig = hybrid()
    rig.run(job(100, 20))
    assert len(rig.model.steps) == 20 and not rig.caches.states.pool.cached
    (task,) = rig.run(job(20, 500, seed=1))
    assert task.key_at(512) in rig.caches.states.pool.cached
    assert rig.caches.states.pool.num_touched == 3


@each_kind
def test_a_system_prompt_is_cached_once_two_prompts_have_parted_after_it(kind):
    rig = Rig(ToyModel(**kind), num_pages=400)
    tasks = [run_right(rig, job(300, 2, seed, prefix=prompt(500, 9)))[0] for seed in range(3)]
    assert tasks[2].cached_tokens == 480


@each_kind
@pytest.mark.parametrize(("shared", "own"), [(320, 20), (320, 200), (2016, 60)])
def test_prompts_that_start_together_compute_their_shared_start_once(kind, shared, own):
    rig = Rig(ToyModel(**kind), num_pages=400)
    run_right(rig, *(job(own, 8, seed, prefix=prompt(shared, 9)) for seed in range(6)))
    assert rig.model.num_tokens_run == shared + 6 * (own + 7)
    assert max(map(len, rig.model.steps)) == 6


def test_prompts_that_stop_for_a_snapshot_still_share_a_step():
    rig = hybrid()
    run_right(rig, *(job(150, 1, seed) for seed in range(5)))
    assert [len(spans) for spans in rig.model.steps] == [5, 5]


def test_a_preempted_hybrid_goes_on_from_a_snapshot():
    rig = hybrid(num_pages=14, headroom_tokens=0)
    run_right(rig, job(30, 110), job(280, 100, seed=1))
    assert rig.num_preemptions
    assert rig.model.num_tokens_run < 139 + 379 + 100


def test_with_one_state_slot_tasks_take_turns_and_the_last_state_is_a_snapshot():
    rig = hybrid(num_states=1)
    _, last = run_right(rig, job(200), job(150, 11, seed=1))
    assert max(map(len, rig.model.steps)) == 1
    assert run_right(rig, job(9, prefix=last.token_ids))[0].cached_tokens == 160


@each_kind
@pytest.mark.parametrize("failing_step", [1, 2])
def test_a_failed_step_leaves_no_bad_snapshot_or_page(kind, failing_step):
    rig = Rig(ToyModel(**kind), work_alone=140)
    forward = rig.model.forward

    def fail_halfway(spans):
        logits = forward(spans)
        if len(rig.model.steps) == failing_step:
            rig.model.states[spans[0].state :][:1] = 7
            fail(spans)
        return logits

    rig.model.forward = fail_halfway
    (failed,) = rig.run(job(400))
    assert isinstance(rig.outcomes[failed][-1], TokenlineError)
    run_right(rig, job(400))


@pytest.mark.parametrize(("kind", "drafts"), [("window", True), ("hybrid", False)])
def test_speculation_works_with_windows_and_is_off_with_a_state(kind, drafts):
    rig = Rig(ToyModel(copier, **KINDS[kind]), speculative_tokens=8, num_window_pages=5)
    run_right(rig, job(40, 200))
    assert (len(rig.model.steps) < 50) == drafts


def test_a_sequence_starts_again_as_it_outgrows_the_rope_and_shares_only_with_its_like():
    rig = Rig(ToyModel(copier, rope_switch=100), speculative_tokens=8)
    (first,) = run_right(rig, job(40, 100))
    spans = [span for (span,) in rig.model.steps]
    assert all(span.is_long == (span.start + len(span.token_ids) > 100) for span in spans)
    assert [len(span.token_ids) for span in spans if span.start == 0] == [40, 101]
    again = [job(0, 1, prefix=first.token_ids[:length]) for length in (70, 135)]
    assert [task.cached_tokens for task in run_right(rig, *again)] == [64, 128]


@each_kind
@pytest.mark.parametrize("seed", range(2))
def test_random_turns_cancels_and_failures_leave_every_output_and_pool_right(kind, seed):
    rng = random.Random(seed)
    logits_after = functools.partial(copier, lean=7.0)
    rig = Rig(
        ToyModel(logits_after, rope_switch=rng.choice([None, 90]), **kind),
        num_pages=rng.choice([9, 14]),
        idle_limit=rng.choice([None, 2]),
        num_window_pages=rng.choice([5, 9, 20]),
        num_states=rng.choice([3, 8]),
        min_snapshot_tokens=32,
        headroom_tokens=0,
        work_beside_streams=40,
        work_alone=rng.choice([64, 200]),
        speculative_tokens=3 * (seed % 2),
    )
    tasks, lost = [], set()
    for _ in range(400):
        if rng.random() < 0.08:
            earlier = rng.choice(tasks[-4:]).token_ids if tasks else []
            prefix = rng.choice([[], prompt(100, 7), earlier[: rng.randint(60, 180)]])
            shape = rng.randint(1, 30), rng.randint(0, 70), rng.randrange(3)
            adapter, scoring = rng.choice([None, None, "a"]), rng.choice([None, None, None, 0])
            tasks.append(rig.add(job(*shape, adapter, prefix, prompt_logprobs=scoring)))
        if tasks and rng.random() < 0.02:
            lost.add(cancelled := rng.choice(tasks))
            rig.scheduler.end(cancelled)
        is_failing = rng.random() < 0.01
        rig.model.before_step = fail if is_failing else lambda spans: None
        lost |= {task for task, _ in rig.step() if is_failing}
        for task in rig.scheduler.running:
            assert NO_PAGE not in task.window_pages[task.num_passed_pages :]
    rig.model.before_step = lambda spans: None
    rig.run()

    assert any(task.cached_tokens for task in tasks)
    for task in set(tasks) - lost:
        assert rig.ids(task) == greedy(task.job, logits_after)


def sized(spec, context, **settings):
    model = ToyModel(context=context)
    model.cache, model.attach = spec, lambda memory: None
    return memory.make_caches(model, RunnerConfig(model="", **settings))


@pytest.mark.parametrize("is_asked_for", [True, False])
@pytest.mark.parametrize(
    "spec",
    [
        CacheSpec(page_bytes=800, state_bytes=20_000),
        CacheSpec(page_bytes=130, window_page_bytes=720, window=512),
        CacheSpec(page_bytes=0, window_page_bytes=500, window=4096),
        CacheSpec(page_bytes=64, window_page_bytes=64, window=100, state_bytes=640),
    ],
)
def test_the_budget_that_a_message_names_is_the_least_that_holds_the_context(spec, is_asked_for):
    settings = {"max_model_len": 32768 if is_asked_for else None}
    with pytest.raises(StartupError) as caught:
        sized(spec, 32768, kv_cache_bytes=1, **settings)
    least = int(re.search(r"BYTES to (\d+)", str(caught.value))[1])
    for budget in least, 3 * least + 17:
        pools, _, info = sized(spec, 32768, kv_cache_bytes=budget, **settings)
        assert info.context_length == 32768 and len(pools.pages) >= 1024
        assert not spec.window or (len(pools.window_pages) - 1) * PAGE_TOKENS >= spec.window - 1
        assert not spec.state_bytes or len(pools.states)
        assert 0.95 * budget < sum(pool.nbytes for pool in pools) <= budget
    assert sized(spec, 32768, kv_cache_bytes=least - 1).info.context_length < 32768


def test_a_context_that_nobody_asked_for_leaves_a_hybrid_states_for_a_batch():
    spec = CacheSpec(page_bytes=800, state_bytes=20_000)
    pools, _, info = sized(spec, 262_144, kv_cache_bytes=4_000_000)
    assert len(pools.states) >= 32 and info.context_length > 100_000


@each_kind
def test_the_least_budget_runs_a_sequence_of_the_whole_context(kind):
    model = ToyModel(context=300, **kind)
    with pytest.raises(StartupError) as caught:
        Rig(model, config=RunnerConfig(model="", kv_cache_bytes=1, max_model_len=300))
    least = int(re.search(r"BYTES to (\d+)", str(caught.value))[1])
    rig = Rig(model, config=RunnerConfig(model="", kv_cache_bytes=least, max_model_len=300))
    usages = []
    model.before_step = lambda spans: usages.append(rig.caches.usage)
    run_right(rig, job(250, 50), job(250, 50))
    assert max(usages) == 1 and rig.caches.usage == 0
