"""Picks a whole step's tokens on the device, with PyTorch's operations and no read-back.

A row's random numbers are a hash of its seed and of its token's place in the output. So they do
not depend on the batch, and no generator's state has to be kept or taken back.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenline.contract import Logprobs, Sampling

from ...model import NONE_ALLOWED, NOT_NUMBERS, Draw, Pick
from ...sampling import GROUP_TOKENS, LARGEST, LOWEST_LOGPROB
from .penalties import Penalties
from .transfer import Download, upload

_CHUNK_LOGITS = 1 << 24  # logits sampled at a time, which bounds the temporary copies
_GREEDY = Sampling(temperature=0)
# SplitMix64's constants, as signed integers.
_STEP, _FIRST_MIX, _SECOND_MIX = (
    each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class DeviceSampler:
    """Samples as the host's `Sampler` does, with other random numbers."""

    def __init__(self) -> None:
        self._penalties = Penalties()

    def release(self, sequence_id: int) -> None:
        self._penalties.release(sequence_id)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> "DevicePicks":
        size = max(1, _CHUNK_LOGITS // logits.shape[1])
        chunks = []
        for at in range(0, len(draws), size):
            rows, own = logits[at : at + size], draws[at : at + size]
            chunks.append(_Chunk(rows, _pick(self._penalties.adjust(rows, own), own), own))
        return DevicePicks(chunks, logits.device)


class DevicePicks:
    """Implements `Picks` for a step that was sampled in chunks of rows."""

    def __init__(self, chunks: list["_Chunk"], device: torch.device) -> None:
        self._chunks = chunks
        none = torch.empty(0, dtype=torch.int64, device=device)
        self.ids = torch.cat([none, *(chunk.ids for chunk in chunks)])

    def collect(self) -> list[Pick]:
        return [pick for chunk in self._chunks for pick in chunk.collect()]


class _Chunk:
    """Some rows' picks and the logprobs that they asked for, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, draws: Sequence[Draw]) -> None:
        self.ids = tokens.clamp(min=0)
        self._num_top = {
            row: min(draw.num_top, draw.vocab_size)
            for row, draw in enumerate(draws)
            if draw.num_top is not None
        }
        if not self._num_top:
            self._download = Download(tokens)
            return
        rows = upload(np.array(list(self._num_top)), logits.device)
        logits = logits[rows]
        top = _top_ids(logits, max(self._num_top.values()))
        logprobs = logits.log_softmax(-1).gather(1, torch.cat([self.ids[rows, None], top], 1))
        self._download = Download(tokens, top, logprobs.clamp(min=LOWEST_LOGPROB))

    def collect(self) -> list[Pick]:
        tokens, *reports = self._download.wait()
        picks = [Pick(token) for token in tokens]
        for (row, count), top, (own, *others) in zip(self._num_top.items(), *reports, strict=True):
            if math.isnan(own):
                picks[row] = Pick(NOT_NUMBERS)
            elif tokens[row] >= 0:
                best = list(zip(top[:count], others[:count], strict=True))
                picks[row] = Pick(tokens[row], Logprobs(own, best))
        return picks


def _pick(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Return int64 [rows]: each row's token, or else `NOT_NUMBERS` or `NONE_ALLOWED`."""
    best, tokens = scores.max(-1)  # a NaN wins, and of equals the first
    options = [draw.options if draw.given is None else _GREEDY for draw in draws]
    if any(
        each.temperature or draw.given is not None
        for each, draw in zip(options, draws, strict=True)
    ):
        facts = [
            (draw.seed, draw.index, each.temperature > 0, -1 if draw.given is None else draw.given)
            for each, draw in zip(options, draws, strict=True)
        ]
        seeds, indexes, is_drawn, given = upload(np.array(facts, dtype=np.int64), scores.device).T
        if any(each.temperature for each in options):
            drawn = _draw(weigh(scores, best, options), seeds, indexes)
            tokens = torch.where(is_drawn > 0, drawn, tokens)
        tokens = torch.where(given >= 0, given, tokens)
    return tokens.masked_fill(~best.isfinite(), NOT_NUMBERS).masked_fill(
        best.isneginf(), NONE_ALLOWED
    )


def weigh(scores: Tensor, best: Tensor, options: Sequence[Sampling]) -> Tensor:
    """Return unnormalised probabilities, after temperature, `min_p`, `top_k` and `top_p`."""
    width, device = scores.shape[1], scores.device
    factors = [
        (min(max(1 / (each.temperature or 1), 1 / LARGEST), LARGEST), each.min_p, each.top_p)
        for each in options
    ]
    inverse_temperature, min_p, top_p = upload(np.array(factors, dtype=np.float32), device).T[
        ..., None
    ]
    weights = (scores - best[:, None]).mul_(inverse_temperature).exp_()  # the best token weighs 1
    if any(each.min_p for each in options):
        weights.masked_fill_(weights < min_p, 0)
    limits = [
        (row, min(each.top_k or width, width))
        for row, each in enumerate(options)
        if each.temperature and (0 < each.top_k < width or each.top_p < 1)
    ]
    if not limits:
        return weights
    rows, top_k = upload(np.array(limits), device).T
    own_scores, kept = scores[rows], weights[rows]
    most = max(count for _, count in limits)
    ranked, order = own_scores.sort(descending=True) if most == width else own_scores.topk(most)
    kept.masked_fill_(own_scores < ranked.gather(1, top_k[:, None] - 1), 0)
    # A token is in the nucleus if those heavier than it do not fill it. Equals stay together.
    heaviest, share = kept.gather(1, order), top_p[rows]
    is_filled = heaviest.cumsum(1) > share * kept.sum(1, keepdim=True)
    last = (~is_filled).sum(1, keepdim=True).clamp(max=most - 1)
    kept.masked_fill_(kept < heaviest.gather(1, last) * (share < 1), 0)
    return weights.index_copy_(0, rows.contiguous(), kept)


def _draw(weights: Tensor, seeds: Tensor, indexes: Tensor) -> Tensor:
    """Draw a token for each row, as the host does: first a group of tokens, then one inside it.

    Each weight is divided by an exponential random number, and the largest result is picked. This
    is the Gumbel-max trick, without the logarithm.
    """
    groups = functional.pad(weights, (0, -weights.shape[1] % GROUP_TOKENS))
    groups = groups.unflatten(1, (-1, GROUP_TOKENS))
    counters = torch.arange(1, GROUP_TOKENS + groups.shape[1] + 1, device=weights.device)
    keys = _mix(_mix(seeds + _STEP) + indexes * _STEP)
    bits = _unsigned_shift(_mix(keys[:, None] + counters * _STEP), 12)
    noise = -((bits.double() + 0.5) * 2.0**-52).log()
    group = (groups.sum(2) / noise[:, GROUP_TOKENS:]).argmax(1)
    members = groups[torch.arange(len(group), device=group.device), group]
    member: Tensor = (members / noise[:, :GROUP_TOKENS]).argmax(1)
    return member.add_(group * GROUP_TOKENS)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _unsigned_shift(x, 30)) * _FIRST_MIX
    x = (x ^ _unsigned_shift(x, 27)) * _SECOND_MIX
    return x ^ _unsigned_shift(x, 31)


def _unsigned_shift(x: Tensor, bits: int) -> Tensor:
    """Shift right as if `x` were unsigned."""
    return x >> bits & (1 << 64 - bits) - 1


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """Return the best ids, best first. Ties, which are common in 16 bits, go to the lowest id."""
    if not count:
        return logits.new_empty((len(logits), 0), dtype=torch.int64)
    bits = logits.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long()  # as the floats are
    ids = torch.arange(logits.shape[1], device=logits.device)
    return ordered.mul_(2**32).sub_(ids).topk(count).indices
