"""Callers share prefill, places and pages by their weights."""

import dataclasses

import pytest

from tests.runners.pytorch.loop.test_caches import run_right
from tests.runners.pytorch.loop.test_scheduler import job
from tests.support.toy import Rig, greedy


def of(caller, *shape, weight=1.0, **options):
    return dataclasses.replace(job(*shape, **options), caller=caller, weight=weight)


def rows_until_first_token(rig, each):
    """At worst: it arrives just as a step begins."""
    before = rig.model.num_tokens_run
    rig.step()
    task = rig.add(each)
    while not rig.outcomes[task]:
        rig.step()
    return rig.model.num_tokens_run - before


@pytest.mark.parametrize("flood_length", [30, 500])
@pytest.mark.parametrize("length", [30, 128, 600])
def test_a_flood_at_most_triples_the_work_before_anothers_first_token(length, flood_length):
    calm, flooded = (Rig(num_pages=400, max_running=16) for _ in range(2))
    for seed in range(15):
        calm.add(of("flood", 5, 99, seed))
    for seed in range(100):
        flooded.add(of("flood", flood_length, 8, seed))
    for _ in range(12):
        calm.step(), flooded.step()
    newcomer = of("other", length, 1, 999)
    assert rows_until_first_token(flooded, newcomer) <= 3 * rows_until_first_token(calm, newcomer)


def test_prefill_goes_by_weight():
    rig = Rig(num_pages=400)
    light = [rig.add(of("light", 200, 1, seed)) for seed in range(40)]
    heavy = [rig.add(of("heavy", 200, 1, 50 + seed, weight=3)) for seed in range(40)]
    while not rig.outcomes[heavy[29]]:
        rig.step()
    assert 8 <= sum(bool(rig.outcomes[task]) for task in light) <= 12


@pytest.mark.parametrize("limit", [{"max_running": 6}, {"num_pages": 18}])
def test_a_flood_gives_up_places_until_the_shares_are_even_and_no_further(limit):
    rig = Rig(**limit)
    flood = [rig.add(of("flood", 10, 80, seed)) for seed in range(8)]
    for _ in range(5):
        rig.step()
    others = [rig.add(of("other", 10, 80, 9 + seed)) for seed in range(5)]
    for _ in range(60):
        rig.step()
    assert rig.scheduler.running == flood[:3] + others[:3]
    assert rig.num_preemptions == 3
    rig.run()
    assert all(rig.ids(task) == greedy(task.job) for task in flood + others)


def test_when_pages_run_out_the_most_served_caller_gives_way():
    rig = Rig(num_pages=6, headroom_tokens=0)
    older = rig.add(of("heavy", 90, 60))
    rig.step()
    rig.add(of("light", 10, 80, 1))
    while not rig.num_preemptions:
        rig.step()
    assert list(rig.scheduler.waiting) == [older]


def test_a_trickle_of_light_callers_does_not_stop_a_heavy_one():
    rig = Rig(num_pages=200)
    long = rig.add(of("heavy", 1000, 1))
    for step in range(30):
        rig.add(of(f"light {step}", 5, 1, step + 1))
        rig.step()
    assert rig.outcomes[long]


@pytest.mark.parametrize("caller", ["", "one"])
def test_a_short_prompt_passes_many_long_ones_of_its_own_caller(caller):
    rig = Rig(num_pages=400)
    long = [rig.add(of(caller, 2000, 1, seed)) for seed in range(30)]
    short = rig.add(of(caller, 100, 1, 99))
    for _ in range(3):
        rig.step()
    assert rig.outcomes[short] and not rig.outcomes[long[1]]


def test_callers_that_share_a_prefix_compute_it_once():
    rig = Rig()
    run_right(rig, *(of(caller, 650, 1) for caller in "abc"))
    assert rig.model.num_tokens_run == 650 + 2 * 10


def test_jobs_share_pages_only_under_the_same_salt():
    rig = Rig()
    jobs = [dataclasses.replace(job(70), cache_salt=salt) for salt in ("", "a", "\ud800", "a", "")]
    assert [task.cached_tokens for task in run_right(rig, *jobs)] == [0, 0, 0, 64, 64]
