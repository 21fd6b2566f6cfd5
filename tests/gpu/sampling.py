"""The device's sampler against the host's."""

import dataclasses
from collections import Counter

import numpy as np
import torch

from runners.pytorch.backends.cuda.sampler import DeviceSampler
from runners.pytorch.sampling import Sampler
from tokenline.contract import Job, Sampling

VOCAB = 700  # two whole groups of the race, and part of a third
PROMPT = [5, 300, 5, 699]
OUTPUT = [300, 300, 17, 650]
END = 17
OPTIONS = {
    "plain": Sampling(),
    "cold": Sampling(temperature=0.4),
    "top_k": Sampling(temperature=1.7, top_k=5),
    "top_p": Sampling(top_p=0.7),
    "min_p": Sampling(min_p=0.3),
    "all cuts": Sampling(temperature=2.0, top_k=9, top_p=0.8, min_p=0.05),
    "penalties": Sampling(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=-0.7),
    "bias and min_tokens": Sampling(logit_bias={40: 9.0, 5: -100.0}, min_tokens=9),
}


def peaked_logits():
    """A dozen likely tokens, of which two are equal, in every group."""
    logits = np.random.default_rng(0).standard_normal(VOCAB, dtype=np.float32)
    logits[[5, 300, 17, 650, 699, 0, 255, 256, 511, 512, 77, 78]] = np.linspace(9, 7, 12)
    logits[0] = logits[699]
    return logits


def host_sampler(options, matcher=None, **changes):
    sampling = dataclasses.replace(options, **changes)
    job = Job(prompt_ids=PROMPT, output_ids=OUTPUT, max_tokens=99, sampling=sampling, end_ids={END})
    return Sampler(job, VOCAB, matcher)


def draw_for(options, sequence_id=0, **changes):
    return host_sampler(options, **changes).draw(sequence_id, PROMPT + OUTPUT)


def picks(device, draws, logits=None):
    logits = torch.tensor(peaked_logits()) if logits is None else logits
    rows = logits.to(device).expand(len(draws), -1).contiguous()
    return DeviceSampler().sample(rows, draws).collect()


def assert_alike(first, second):
    """Two samples of one size: no token's counts are over 4.5 standard deviations apart."""
    first, second = Counter(first), Counter(second)
    for token in first | second:
        total = first[token] + second[token]
        assert abs(first[token] - second[token]) <= 4.5 * total**0.5, (token, first, second)


def check_distribution(device, options, count=4000):
    """Over seeds, and over the places in one seed's output."""
    logits = peaked_logits()
    expected = [host_sampler(options, seed=seed).pick(logits) for seed in range(count)]
    draw = draw_for(options, seed=1)
    for field in ("seed", "index"):
        draws = [dataclasses.replace(draw, **{field: value}) for value in range(count)]
        actual = [pick.token for pick in picks(device, draws)]
        assert_alike(actual, expected)
        if options.top_k or options.min_p or options.top_p < 1:
            assert set(actual) == set(expected)


def check_distributions(device):
    for options in OPTIONS.values():
        check_distribution(device, options)


def check_seeds(device):
    """A seed gives one token alone, in any batch, and beside an adapter with more tokens."""
    kinds = [*OPTIONS.values(), Sampling(temperature=0)] * 4
    draws = [draw_for(options, index, seed=-index) for index, options in enumerate(kinds)]
    alone = [picks(device, [draw])[0] for draw in draws]
    assert len(set(alone)) > 5
    assert picks(device, draws) == alone
    wider = torch.cat([torch.tensor(peaked_logits()), torch.full((300,), -torch.inf)])
    assert picks(device, draws[::-1], wider) == alone[::-1]


def check_logprobs(device):
    logits = peaked_logits()
    counts = [0, 5, None, 20]
    options = OPTIONS["bias and min_tokens"]
    draws = [draw_for(options, seed=seed, logprobs=count) for seed, count in enumerate(counts)]
    draws.append(dataclasses.replace(draws[1], given=123))
    results = picks(device, draws)
    assert results[2].logprobs is None and results[4].token == 123
    for draw, (token, actual) in zip(draws, results, strict=True):
        if draw.num_top is not None:
            expected = host_sampler(options).logprobs(logits, token, draw.num_top)
            assert [id_ for id_, _ in actual.top] == [id_ for id_, _ in expected.top]
            values = ([each.logprob, *dict(each.top).values()] for each in (actual, expected))
            np.testing.assert_allclose(*values, atol=1e-4)


SAMPLING_CASES = {
    "the sampler's distributions": check_distributions,
    "seeds": check_seeds,
    "logprobs": check_logprobs,
}
