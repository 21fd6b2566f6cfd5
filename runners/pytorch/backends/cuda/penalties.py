"""Bias, penalties and masks for a batch of logits, in the order of the host's sampler."""

import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...model import Draw
from ...sampling import LARGEST
from .transfer import upload


class _History:
    """A sequence's distinct tokens, and how often its output has each."""

    def __init__(self) -> None:
        self.ids, self.counts = array.array("q"), array.array("q")
        self._places: dict[int, int] = {}
        self._length = 0

    def catch_up(self, draw: Draw) -> "_History":
        for position, token in enumerate(draw.token_ids[self._length :], self._length):
            if token not in self._places:
                self._places[token] = len(self.ids)
                self.ids.append(token)
                self.counts.append(0)
            self.counts[self._places[token]] += position >= draw.prompt_length
        self._length = len(draw.token_ids)
        return self


class Penalties:
    """Turns logits into scores. Only the places that change are sent to the device."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def release(self, sequence_id: int) -> None:
        self._histories.pop(sequence_id, None)

    def adjust(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Return the scores, and leave `logits` as it is."""
        own = [(row, draw) for row, draw in enumerate(draws) if draw.given is None]
        biased = [(row, draw) for row, draw in own if draw.options.logit_bias]
        penalized = [(row, draw) for row, draw in own if _has_penalties(draw)]
        masked = [(row, draw) for row, draw in own if draw.allowed is not None]
        width = logits.shape[1]
        banned = [row * width + token for row, draw in own for token in draw.banned]
        if not (biased or penalized or masked or banned):
            return logits
        scores = logits.clone(memory_format=torch.contiguous_format)
        if biased:
            _add_bias(scores, biased)
        if penalized:
            self._penalize(scores, penalized)
        if masked:
            _mask(scores, masked)
        if banned:
            scores.view(-1).index_fill_(0, upload(np.array(banned), scores.device), -torch.inf)
        return scores

    def _penalize(self, scores: Tensor, draws: list[tuple[int, Draw]]) -> None:
        histories = [
            self._histories.setdefault(draw.sequence_id, _History()).catch_up(draw)
            for _, draw in draws
        ]
        options = [draw.options for _, draw in draws]
        factors = [(o.repetition_penalty, o.presence_penalty, o.frequency_penalty) for o in options]
        owners = np.repeat(np.arange(len(draws)), [len(each.ids) for each in histories])
        starts = np.array([row * scores.shape[1] for row, _ in draws])
        places = np.concatenate([each.ids for each in histories]) + starts[owners]
        counts = np.concatenate([each.counts for each in histories])
        at, owner, count = upload(np.stack([places, owners, counts]), scores.device)
        by_owner = upload(np.array(factors, dtype=np.float64), scores.device)
        repetition, presence, frequency = by_owner[owner].T
        repetition = repetition.clamp(1 / LARGEST, LARGEST)
        old = scores.view(-1)[at].double()
        new = torch.where(old < 0, old * repetition, old / repetition).clamp(-LARGEST, LARGEST)
        penalty = torch.where(count > 0, presence + count * frequency, 0).clamp(-LARGEST, LARGEST)
        scores.view(-1).index_copy_(0, at, new.where(old.isfinite(), old).float() - penalty.float())


def _has_penalties(draw: Draw) -> bool:
    options = draw.options
    return bool(
        options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
    )


def _add_bias(scores: Tensor, draws: list[tuple[int, Draw]]) -> None:
    places = [row * scores.shape[1] + id_ for row, draw in draws for id_ in draw.options.logit_bias]
    biases = np.array([bias for _, draw in draws for bias in draw.options.logit_bias.values()])
    values = upload(biases.clip(-LARGEST, LARGEST).astype(np.float32), scores.device)
    scores.view(-1).index_add_(0, upload(np.array(places), scores.device), values)


def _mask(scores: Tensor, draws: list[tuple[int, Draw]]) -> None:
    """Apply the grammars' masks, which go to the device packed as bits."""
    width, device = scores.shape[1], scores.device
    packed = np.zeros((len(draws), -(-width // 8)), dtype=np.uint8)
    for bits, (_, draw) in zip(packed, draws, strict=True):
        assert draw.allowed is not None
        bits[: -(-len(draw.allowed) // 8)] = np.packbits(draw.allowed, bitorder="little")
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    allowed = (upload(packed, device)[..., None] >> shifts & 1).flatten(1)[:, :width]
    rows = upload(np.array([row for row, _ in draws]), device)
    scores.index_copy_(0, rows, scores[rows].masked_fill_(allowed == 0, -torch.inf))
