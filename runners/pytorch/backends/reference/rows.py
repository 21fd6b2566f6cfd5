"""The tokens that an operation runs on, and what all layers work out from them just once."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...lora.patch import Patch
from ...model import Span, image_features, rope_positions
from ...ops import Rotation
from ...prompt_images import stretches
from .attention import PagedAttention, TokenRun, to_device


class FittedAdapter(NamedTuple):
    """An adapter as a step uses it. The base model is one with no patches."""

    patches: Mapping[str, Patch]
    vocab_size: int


class StepRows:
    """The tokens of some spans, one row each. Neighbours with one adapter form a segment."""

    def __init__(
        self,
        spans: Sequence[Span],
        adapters: Mapping[str | None, FittedAdapter],
        device: torch.device,
    ) -> None:
        self.spans = spans
        self._device = device
        tokens = [
            (token, position, span.is_long)
            for span in spans
            for position, token in enumerate(span.token_ids, span.start)
        ]
        self.ids, self.positions, self._is_long = to_device(tokens, device).T.contiguous().unbind()
        self.image_features = image_features(spans)
        self.segments: list[tuple[slice, FittedAdapter]] = []
        row = 0
        for digest, same in itertools.groupby(spans, key=lambda span: span.adapter):
            size = sum(len(span.token_ids) for span in same)
            self.segments.append((slice(row, row + size), adapters[digest]))
            row += size
        self._cos_sin: dict[Rotation, tuple[Tensor, Tensor]] = {}
        self._paged: dict[bool, PagedAttention] = {}

    def patches(self, module: str | None) -> Iterator[tuple[slice, Patch]]:
        for rows, adapter in self.segments:
            if module and module in adapter.patches:
                yield rows, adapter.patches[module]

    def cos_sin(self, rotation: Rotation, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return [cos, cos] and [-sin, sin] of each row's angles: [rows, 1, 2 * pairs]."""
        if rotation not in self._cos_sin:
            frequencies = rotation.frequencies.to(self._device, non_blocking=True)
            if rotation.long_frequencies is not None:
                long = rotation.long_frequencies.to(self._device, non_blocking=True)
                frequencies = torch.where(self._is_long[:, None] > 0, long, frequencies)
            angles = (self._rope_positions(rotation) * frequencies)[:, None]
            cos = (angles.cos() * rotation.scale).to(dtype)
            sin = (angles.sin() * rotation.scale).to(dtype)
            self._cos_sin[rotation] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return self._cos_sin[rotation]

    def _rope_positions(self, rotation: Rotation) -> Tensor:
        """Return [rows, pairs], or [rows, 1] if all pairs rotate by the same position."""
        if rotation.axes is None or not any(span.images for span in self.spans):
            return self.positions[:, None]
        positions = torch.from_numpy(rope_positions(self.spans))
        return positions[:, rotation.axes].to(self._device)

    def paged(self, has_window: bool) -> PagedAttention:
        if has_window not in self._paged:
            runs = [
                TokenRun(
                    start, end - start, span.window_pages if has_window else span.pages, horizon
                )
                for span in self.spans
                for start, end, horizon in stretches(span.images, span.start, span.end, has_window)
            ]
            self._paged[has_window] = PagedAttention(runs, self._device)
        return self._paged[has_window]
