"""How far the runner's logprobs are from the expected ones, and how far they may be."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenline.contract import Logprobs


class Tolerance(NamedTuple):
    """The most that rounding explains at one precision."""

    precision: str
    divergence: float
    gap: float


FLOAT32 = Tolerance("float32", 1e-4, 0.02)
BITS_16 = Tolerance("16 bits", 0.005, 1.0)
BITS_8 = Tolerance("8 bits", 0.05, 3.0)
BITS_4 = Tolerance("under 8 bits", 0.3, 8.0)


def pick_tolerance(
    description: str, dtype: str, quantization: str | None, reference_dtype: str
) -> Tolerance:
    """The tolerance of the less precise side. `description` is the runner's own."""
    if quantization:
        return BITS_8 if "8" in quantization else BITS_4
    is_compiled = description.startswith("compiled model")
    if is_compiled and re.search(r"\b(Q\d_|affine)", description):
        return BITS_8  # both sides have the same weights, but the kernels round the activations
    # Otherwise the CPU kernels compute in float32, whatever the weights are stored in.
    is_float32 = dtype == "float32" or (is_compiled and dtype != "bfloat16")
    is_exact = is_float32 and reference_dtype == "float32" and "float16 KV" not in description
    return FLOAT32 if is_exact else BITS_16


@dataclass(frozen=True)
class Agreement:
    """The comparison of some generated tokens."""

    num_tokens: int
    divergence: float  # the mean KL from the expected distribution, in nats
    gap: float  # the largest difference in one logprob
    top_1: float  # the share of tokens at which both sides have the same top token

    def is_within(self, tolerance: Tolerance) -> bool:
        """Whether this is a match. `top_1` does not count, as a near tie can go either way."""
        return self.divergence <= tolerance.divergence and self.gap <= tolerance.gap


def compare(actual: Sequence[Logprobs], expected: Tensor) -> Agreement:
    """Compare the runner's top logprobs with `expected`, which is [len(actual), vocab].

    All tokens outside the runner's top ones count as one outcome.
    """
    divergences, gaps, num_same = [], [], 0
    for entry, row in zip(actual, expected, strict=True):
        ids = [token for token, _ in entry.top]
        ours = torch.tensor([logprob for _, logprob in entry.top], dtype=torch.float64)
        theirs = row[ids].double()
        gaps.append(torch.where(ours == theirs, 0, ours - theirs).abs().max())
        p, q = _with_rest(theirs), _with_rest(ours)
        divergences.append((p * (p / q).log()).sum().clamp(min=0))
        num_same += bool(theirs[0] == row.max())
    divergence, gap = torch.stack(divergences).mean(), torch.stack(gaps).max()
    return Agreement(len(actual), float(divergence), float(gap), num_same / len(actual))


def _with_rest(logprobs: Tensor) -> Tensor:
    """These tokens' probabilities, then that of all others, which float32 knows to 1e-6."""
    top = logprobs.exp().clamp(min=1e-30)
    both = torch.cat([top, (1 - top.sum(0, keepdim=True)).clamp(min=1e-6)])
    return both / both.sum()
