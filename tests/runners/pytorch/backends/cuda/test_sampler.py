import dataclasses

import numpy as np
import pytest
import torch

from runners.pytorch.backends.cuda import sampler
from runners.pytorch.backends.cuda.sampler import DeviceSampler
from runners.pytorch.model import NONE_ALLOWED, NOT_NUMBERS
from tests.gpu import sampling
from tests.gpu.kernels import CPU
from tests.gpu.sampling import OPTIONS, OUTPUT, PROMPT, VOCAB, draw_for, host_sampler, picks
from tokenline.contract import Sampling

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("name", OPTIONS)
def test_its_distribution_is_the_hosts(name):
    sampling.check_distribution(CPU, OPTIONS[name])


def test_a_seed_does_not_depend_on_the_batch(monkeypatch):
    sampling.check_seeds(CPU)
    monkeypatch.setattr(sampler, "_CHUNK_LOGITS", 7 * VOCAB)
    sampling.check_seeds(CPU)


def test_logprobs_are_the_hosts():
    sampling.check_logprobs(CPU)


@pytest.mark.parametrize(
    "options",
    [
        Sampling(
            temperature=0, repetition_penalty=1.2, presence_penalty=0.4, frequency_penalty=0.3
        ),
        Sampling(temperature=0, repetition_penalty=1e300, logit_bias={3: -1e300}, min_tokens=20),
        Sampling(temperature=1e-300, frequency_penalty=0.37),
        Sampling(temperature=1e300, top_k=1, frequency_penalty=0.37),
        Sampling(top_p=1e-9, frequency_penalty=0.37),
    ],
)
def test_a_reply_with_one_choice_at_each_step_is_the_hosts(options):
    host, device, ids = host_sampler(options), DeviceSampler(), PROMPT + OUTPUT
    for logits in sampling.peaked_logits() + np.random.default_rng(0).random((40, VOCAB), "f"):
        [pick] = device.sample(torch.tensor(logits)[None], [host.draw(0, ids)]).collect()
        assert pick.token == host.pick(logits)
        ids.append(pick.token)


def test_a_mask_leaves_the_allowed_tokens_their_odds():
    allowed = np.random.default_rng(0).random(VOCAB) < 0.5
    logits = np.where(allowed, sampling.peaked_logits(), -np.inf)
    expected = [host_sampler(Sampling(), seed=seed).pick(logits) for seed in range(2000)]
    draw = dataclasses.replace(draw_for(Sampling()), allowed=allowed)
    actual = [x.token for x in picks(CPU, [dataclasses.replace(draw, seed=i) for i in range(2000)])]
    assert allowed[actual].all()
    sampling.assert_alike(actual, expected)


@pytest.mark.parametrize("options", [Sampling(temperature=0), OPTIONS["all cuts"]])
@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_row_that_fails_says_why_and_spoils_no_other(options, logprobs):
    draws = [draw_for(options, seed=3, logprobs=logprobs)] * 4
    draws[2] = dataclasses.replace(draws[2], allowed=np.zeros(VOCAB, dtype=bool))
    logits = torch.tensor(sampling.peaked_logits()).repeat(4, 1)
    logits[0, 9], logits[1, 9] = torch.nan, torch.inf
    started = DeviceSampler().sample(logits, draws)
    *failed, sound = started.collect()
    assert [pick.token for pick in failed] == [NOT_NUMBERS, NOT_NUMBERS, NONE_ALLOWED]
    assert [sound] == picks(CPU, draws[3:])
    assert started.ids.tolist() == [0, 0, 0, sound.token]


def test_a_step_may_have_no_rows():
    started = DeviceSampler().sample(torch.empty(0, VOCAB), [])
    assert (started.ids.tolist(), started.collect()) == ([], [])
