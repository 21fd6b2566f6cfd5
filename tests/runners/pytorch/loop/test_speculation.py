import functools

import pytest

from runners.pytorch.loop.prompt_lookup import PromptLookup
from tests.support.grammars import json_grammar
from tests.support.toy import END, VOCABULARY, Rig, ToyModel, copier, greedy, noise, prompt
from tokenline.contract import Job, Sampling

GREEDY = Sampling(temperature=0)


def test_the_draft_is_what_followed_the_longest_and_latest_match():
    assert PromptLookup([1, 2, 3, 4, 5, 6, 0, 3, 4, 7, 8, 1, 2, 3, 4]).propose(4) == [5, 6]
    assert PromptLookup([3, 4, 5, 6, 3, 4, 7, 8, 3, 4]).propose(4) == [7, 8]
    assert PromptLookup([1, 2, 3, 1]).propose(4) == []
    assert PromptLookup([1]).propose(4) == []


def test_tokens_added_later_are_found_too():
    tokens = [1]
    lookup = PromptLookup(tokens)
    for token in [2, 3, 4, 5, 6, 3]:
        tokens.append(token)
        assert lookup.propose(4) == []
    tokens.append(4)
    assert lookup.propose(4) == [5, 6]


def test_copying_takes_a_fraction_of_the_steps_and_stops_at_max_tokens():
    rig = Rig(ToyModel(copier), speculative_tokens=8)
    (task,) = rig.run(Job(prompt_ids=prompt(40), max_tokens=200, sampling=GREEDY))
    assert rig.ids(task) == greedy(task.job, copier)
    assert len(rig.model.steps) < 30
    assert rig.model.num_tokens_run == 40 + 199


def test_an_end_id_inside_a_draft_ends_the_job_there():
    ids = list(range(40))
    rig = Rig(ToyModel(copier), speculative_tokens=8)
    (task,) = rig.run(Job(prompt_ids=ids, max_tokens=99, sampling=GREEDY, end_ids=frozenset({21})))
    assert rig.ids(task) == ids[:22]
    assert len(rig.model.steps[-1][0].token_ids) > len(rig.outcomes[task][-1].token_ids) > 1


@pytest.mark.parametrize(
    ("options", "schema"),
    [
        ({"temperature": 0}, None),
        ({"top_p": 0.9, "top_k": 50}, None),
        ({"repetition_penalty": 1.05, "frequency_penalty": 0.2, "min_tokens": 90}, None),
        ({}, {"type": "string", "minLength": 100}),
    ],
)
def test_drafting_changes_neither_ids_nor_logprobs(options, schema):
    job = Job(
        prompt_ids=list(b"a text of forty bytes, for it to repeat."),
        max_tokens=150,
        sampling=Sampling(seed=1, logprobs=2, **options),
        end_ids=frozenset({END}),
        grammar=schema and json_grammar(schema, VOCABULARY),
    )
    wavering = functools.partial(copier, lean=9.0 if options.get("temperature", 1) else 7.0)
    plain, drafting = (Rig(ToyModel(wavering), speculative_tokens=count) for count in (0, 5))
    (expected,), (task,) = plain.run(job), drafting.run(job)
    assert drafting.ids(task) == plain.ids(expected)
    assert drafting.logprobs(task) == plain.logprobs(expected)
    assert len(drafting.model.steps) < len(plain.model.steps)  # some drafts were right
    assert drafting.model.num_tokens_run > plain.model.num_tokens_run  # and some were wrong


def test_drafts_that_always_fail_become_rare():
    def contrary(history, adapter):
        """Uses a dozen tokens, so pairs recur, and never goes on as it did the last time."""
        logits = noise(history)
        logits[12:] = -50
        for length in (4, 2):
            for end in range(len(history) - 1, length - 1, -1):
                if history[end - length : end] == history[-length:]:
                    logits[history[end]] = -50
                    break
        return logits

    rig = Rig(ToyModel(contrary), speculative_tokens=8)
    ids = [token % 12 for token in prompt(300)]
    rig.run(Job(prompt_ids=ids, max_tokens=200, sampling=GREEDY))
    assert 0 < rig.model.num_tokens_run - (300 + 199) < 40


def test_a_large_batch_does_not_draft():
    rig = Rig(ToyModel(copier), speculative_tokens=8)
    rig.run(*(Job(prompt_ids=prompt(40, i), max_tokens=20, sampling=GREEDY) for i in range(12)))
    assert len(rig.model.steps) == 20
