"""Activated LoRA in the loop. The toy checks under which adapter each position was cached."""

import pytest

from tests.runners.pytorch.loop.test_caches import KINDS
from tests.runners.pytorch.loop.test_scheduler import job
from tests.support.toy import Rig, ToyDevice, ToyModel, greedy, prompt

INVOCATION = [270, 271]


def judge(adapter, context, own=20):
    return job(own, 4, 1, adapter, [*context, *INVOCATION])


def run_activated(rig, *jobs):
    tasks = [rig.add(each, INVOCATION) for each in jobs]
    rig.run()
    return tasks


@pytest.mark.parametrize("toy", [ToyModel, ToyDevice])
@pytest.mark.parametrize("kind", [{}, *KINDS.values()], ids=["plain", *KINDS])
def test_five_judges_that_arrive_together_read_their_context_once(kind, toy):
    rig = Rig(toy(**kind), num_pages=100)
    tasks = run_activated(rig, *(judge(name, prompt(2000), own=50) for name in "abcde"))
    assert rig.model.num_tokens_run == 1984 + 5 * (16 + 52 + 3)
    assert all(rig.ids(task) == greedy(task.job) for task in tasks)
    (base,) = rig.run(job(2000))
    assert base.cached_tokens == 1984 and rig.ids(base) == greedy(base.job)


@pytest.mark.parametrize("length", [0, 31, 32, 63, 64, 70])
def test_only_the_pages_before_the_invocation_are_shared_with_others(length):
    rig = Rig()
    rig.run(judge(None, prompt(length), 70), judge("a", prompt(length), 70))  # a as plain LoRA
    first, again, other = (run_activated(rig, judge(name, prompt(length), 70))[0] for name in "aab")
    assert first.cached_tokens == (length // 32 * 32 if length else 64)
    assert other.cached_tokens == length // 32 * 32
    assert again.cached_tokens == (length + 71) // 32 * 32


def test_the_last_invocation_counts_and_without_one_the_base_model_answers():
    rig = Rig()
    twice, absent = run_activated(
        rig, judge("a", [*INVOCATION, *prompt(40)]), job(9, adapter="a", prefix=INVOCATION[:1])
    )
    spans = [span for spans in rig.model.steps for span in spans if span.sequence_id == twice.id]
    assert [(span.start, span.adapter) for span in spans[:2]] == [(0, None), (42, "a")]
    assert rig.ids(absent) == greedy(job(9, prefix=INVOCATION[:1]))
