"""Which formats the settings and a checkpoint call for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from ...checkpoints import Weight
from ...checkpoints.blocks import Quantized
from .formats import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    FloatFormat,
    WeightFormat,
    block_format,
    exact_format,
)
from .vectors import Tile, has_bfloat16_dot

KV_FORMATS = {form.name: form for form in (FLOAT32, FLOAT16, BFLOAT16)}


@dataclass(frozen=True)
class Precision:
    """What the settings ask for. None leaves a choice to the checkpoint."""

    floats: FloatFormat | None = None  # of linear layers that are not quantized
    kv: FloatFormat | None = None

    @classmethod
    def of(cls, dtype: str, kv_dtype: str, tile: Tile, features: Collection[str]) -> "Precision":
        bfloat16 = BFLOAT16_PAIRS if has_bfloat16_dot(tile, features) else BFLOAT16
        return cls(bfloat16 if dtype == "bfloat16" else None, KV_FORMATS.get(kv_dtype))

    def format_for(self, parts: Sequence[Weight]) -> WeightFormat:
        """For weights that are to lie in one matrix."""
        first = parts[0]
        if isinstance(first, Quantized) and all(is_stored_alike(first, part) for part in parts):
            return block_format(first.kind)
        return self.floats or exact_format(parts)


def is_stored_alike(first: Weight, second: Weight) -> bool:
    """Whether one product can take both as they are."""
    if not (isinstance(first, Quantized) and isinstance(second, Quantized)):
        return not isinstance(first, Quantized) and not isinstance(second, Quantized)
    if first.input_order is None or second.input_order is None:
        return first.kind == second.kind and first.input_order is second.input_order
    return first.kind == second.kind and torch.equal(first.input_order, second.input_order)
