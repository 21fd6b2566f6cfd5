import math

import numpy as np
import pytest
import torch
import transformers

from runners.pytorch.sampling import Sampler, fetch_rows, weigh
from tokenline.contract import Job, Sampling
from tokenline.errors import BadRequestError, TokenlineError

VOCAB = 1000
PROMPT = list(range(0, VOCAB, 3))


def sampler(end_ids=(), vocab=VOCAB, **options):
    sampling = Sampling(**options)
    job = Job(prompt_ids=PROMPT, max_tokens=99, sampling=sampling, end_ids=frozenset(end_ids))
    return Sampler(job, vocab)


def logits(seed=0, spread=3):
    return np.random.default_rng(seed).standard_normal(VOCAB, dtype=np.float32) * spread


@pytest.mark.parametrize("spread", [0.1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 5000},
        {"min_p": 0.1},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.5, "logit_bias": {3: 4.0, 4: -100.0}, "min_tokens": 2},
        {"temperature": 1.5, "min_p": 0.01, "top_k": 100},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers_processors(options, spread):
    given, row = Sampling(**options), logits(spread=spread)
    bias = [[[token], value] for token, value in given.logit_bias.items()]
    processors = [
        bias and transformers.SequenceBiasLogitsProcessor(bias),
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), given.min_tokens, [7]),
        transformers.RepetitionPenaltyLogitsProcessor(float(given.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(given.temperature)),
        transformers.MinPLogitsWarper(given.min_p),
        given.top_k and transformers.TopKLogitsWarper(given.top_k),
    ]
    expected = torch.tensor(row)[None]
    for processor in filter(None, processors):
        expected = processor(torch.tensor([PROMPT]), expected)

    scores = sampler([7], **options).adjust(row)
    weights = weigh(scores, scores.max(), given)
    np.testing.assert_allclose(weights / weights.sum(), expected.softmax(-1)[0], rtol=1e-4)
    np.testing.assert_array_equal(row, logits(spread=spread))


@pytest.mark.parametrize(("top_p", "top_k"), [(0.3, VOCAB), (0.7, VOCAB), (0.8, 10)])
def test_top_p_draws_from_transformers_nucleus_in_proportion(top_p, top_k):
    row = logits(seed=2)
    scores = transformers.TopKLogitsWarper(top_k)(None, torch.tensor(row)[None])
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    picker = sampler(seed=0, top_p=top_p, top_k=top_k)
    shares = np.bincount([picker.pick(row) for _ in range(3000)], minlength=VOCAB) / 3000
    assert np.count_nonzero(expected) > 1
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)


def test_presence_and_frequency_count_the_output_and_repetition_the_prompt_too():
    picker = sampler(temperature=0, presence_penalty=0.5, frequency_penalty=1, repetition_penalty=2)
    for token in 1, 1, 2:
        assert picker.pick(np.eye(VOCAB, dtype=np.float32)[token] * 50) == token
    scores = picker.adjust(np.full(VOCAB, 8, dtype=np.float32))
    assert scores[:5].tolist() == [4, 4 - 2.5, 4 - 1.5, 4, 8]


def test_an_end_id_can_come_only_after_min_tokens():
    row = logits()
    best, second = np.argsort(-row)[:2]
    picker = sampler([best], temperature=0, min_tokens=2)
    assert [picker.pick(row) for _ in range(3)] == [second, second, best]


def test_draws_follow_the_distribution_within_and_across_groups():
    chances = {0: 0.4, 5: 0.1, 255: 0.05, 256: 0.25, 999: 0.2}
    row = np.full(VOCAB, -np.inf, dtype=np.float32)
    row[list(chances)] = np.log(list(chances.values()))
    picker = sampler(seed=0)
    draws = [picker.pick(row) for _ in range(4000)]
    shares = {token: draws.count(token) / 4000 for token in set(draws)}
    assert shares == pytest.approx(chances, abs=0.025)


def test_a_seed_gives_one_sample_despite_rounding_and_a_wider_neighbour():
    def sample(seed, change=lambda row: row):
        picker = sampler(seed=seed)
        return [picker.pick(change(logits(step, 1))) for step in range(200)]

    def in_a_batch(row):
        return np.pad(row + logits(999, 1e-4), (0, 600), constant_values=-np.inf)

    assert sample(-(2**63)) == sample(-(2**63), in_a_batch)
    assert len({tuple(sample(seed)) for seed in (1, -1, 2**63 - 1, None, None)}) == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"temperature": 1e300, "top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"temperature": 0, "top_k": 10**30},
        {"temperature": 0, "repetition_penalty": 1e300},
        {"temperature": 0, "logit_bias": {0: -1e300}},
    ],
    ids=str,
)
def test_extreme_values_mean_what_their_limits_do(options):
    row = logits()
    row[1] = 20
    assert sampler(**options).pick(row) == 1


@pytest.mark.filterwarnings("error")
def test_huge_penalties_forbid_or_force_repeats():
    forbids, forces = sampler(frequency_penalty=1e308), sampler(presence_penalty=-1e308)
    assert len({forbids.pick(logits()) for _ in range(50)}) == 50
    assert len({forces.pick(logits()) for _ in range(50)}) == 1
    assert sampler(repetition_penalty=1e-300).pick(logits()) in PROMPT


@pytest.mark.parametrize("temperature", [0, 1])
def test_nothing_is_picked_from_broken_or_fully_masked_logits(temperature):
    for bad in np.nan, np.inf:
        row = logits()
        row[500] = bad
        with pytest.raises(TokenlineError, match="not finite"):
            sampler(temperature=temperature).pick(row)
    with pytest.raises(BadRequestError, match="no token"):
        sampler(range(VOCAB), temperature=temperature, min_tokens=1).pick(logits())


def test_logprobs_are_the_raw_logits_and_always_finite():
    row = logits()
    row[9] = -np.inf
    expected = torch.tensor(row).log_softmax(-1)
    picker = sampler(temperature=0.3, logit_bias={4: 100})
    entry = picker.logprobs(row, picker.pick(row), 5)
    assert entry.logprob == pytest.approx(expected[4].item(), abs=1e-5)
    assert [token for token, _ in entry.top] == expected.topk(5).indices.tolist()
    assert [value for _, value in entry.top] == pytest.approx(expected.topk(5).values, abs=1e-5)
    everything = picker.logprobs(row, 9, 5000)
    assert len(everything.top) == VOCAB
    assert math.isfinite(everything.logprob + everything.top[-1][1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_plain_greedy_rows_leave_an_accelerator_as_ids(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    rows = np.stack([logits(seed) for seed in range(4)])
    rows[3, 5] = np.nan
    pickers = [sampler(temperature=0), sampler(seed=1), sampler(temperature=0, logprobs=0)]
    only_best = [picker.needs_only_best for picker in pickers]
    best, *whole, broken = fetch_rows(torch.tensor(rows, device=device), [*only_best, True])
    assert pickers[0].pick(best) == rows[0].argmax()
    np.testing.assert_array_equal(whole, rows[1:3])
    with pytest.raises(TokenlineError, match="not finite"):
        pickers[0].pick(broken)
