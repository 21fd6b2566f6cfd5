"""How numbers are stored: a weight's format, that of the rows it meets, and the type of the KV."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .arena import Arena
from .matrix import Matrix
from .native import address_of, round_up
from .rowwise import quantize
from .threads import Kernel
from .tile import Layout, Tile, product_address

PACK_ROWS = 2048  # packed at a time, which bounds the temporary copies; whole panels


class ActivationFormat(NamedTuple):
    """What a product takes its rows in, where that is not float32."""

    convert: Kernel  # its operands are a `Convert`
    per_cell: int  # numbers in four bytes
    extra_cells: int

    def cells(self, width: int) -> int:
        return -(-width // self.per_cell) + self.extra_cells


INT16_ROWS = ActivationFormat(quantize, per_cell=2, extra_cells=1)


class WeightFormat:
    """Packs weights into the panels of one layout. This one holds a float for each weight."""

    activations: ActivationFormat | None = None

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def rounded(self, weights: Tensor) -> Tensor:
        """The values that float32 [outputs, inputs] have once packed."""
        return weights.to(getattr(torch, self.layout.value)).float()

    def packed_bytes(self, shape: Sequence[int], tile: Tile) -> int:
        return -(-shape[0] // tile.columns) * self._panel_size(shape[1], tile)[1]

    def pack(self, parts: Sequence[Tensor], tile: Tile, arena: Arena) -> Matrix:
        """Stack weights of [outputs, inputs], each from the start of a panel."""
        depth, panel_bytes = self._panel_size(parts[0].shape[1], tile)
        memory = arena.take(sum(self.packed_bytes(part.shape, tile) for part in parts), np.uint8)
        panels, filled = torch.from_numpy(memory).view(-1, panel_bytes), 0
        for part in parts:
            for piece in part.split(PACK_ROWS):
                if missing := -len(piece) % tile.columns:
                    piece = torch.nn.functional.pad(piece, (0, 0, 0, missing))
                count = len(piece) // tile.columns
                self._fill(panels[filled : filled + count], piece.reshape(count, tile.columns, -1))
                filled += count
        product = product_address(tile, self.layout)
        return Matrix(product, address_of(memory), panel_bytes, filled, depth)

    def _panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        """Steps and bytes."""
        return inputs, inputs * tile.step_bytes(self.layout)

    def _fill(self, panels: Tensor, weights: Tensor) -> None:
        """panels: uint8 [count, panel_bytes]; weights: [count, columns, inputs]."""
        count, columns, inputs = weights.shape
        steps = panels.view(getattr(torch, self.layout.value))
        steps.view(count, inputs, columns).copy_(weights.transpose(1, 2))


class _Bfloat16(WeightFormat):
    def _fill(self, panels: Tensor, weights: Tensor) -> None:
        count, _, inputs = weights.shape
        steps = panels.view(torch.bfloat16).view(count, inputs, -1, 2)
        for half, vector in enumerate(weights.chunk(2, dim=1)):
            steps[..., half].copy_(vector.transpose(1, 2))


class _Int8(WeightFormat):
    activations = INT16_ROWS

    def rounded(self, weights: Tensor) -> Tensor:
        return torch.mul(*self._quantize(weights))

    def _quantize(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Whole numbers from -127 to 127, and the scale of each output's row of them."""
        scales = weights.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return (weights / scales).round(), scales

    def _panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        depth = -(-inputs // 2)
        return depth, depth * tile.step_bytes(self.layout) + 4 * tile.columns

    def _fill(self, panels: Tensor, weights: Tensor) -> None:
        count, columns, inputs = weights.shape
        whole, scales = self._quantize(torch.nn.functional.pad(weights.float(), (0, inputs % 2)))
        pairs = whole.to(torch.int8).view(torch.int16)
        steps = panels[:, : -4 * columns].view(torch.int16)
        steps.view(count, -1, columns).copy_(pairs.transpose(1, 2))
        panels[:, -4 * columns :].view(torch.float32).copy_(scales[..., 0])


FLOAT32, FLOAT16 = WeightFormat(Layout.FLOAT32), WeightFormat(Layout.FLOAT16)
BFLOAT16, INT8 = _Bfloat16(Layout.BFLOAT16), _Int8(Layout.INT8)


def exact_format(parts: Sequence[Tensor]) -> WeightFormat:
    """The narrowest format that holds every weight unchanged."""
    for form, dtype in ((BFLOAT16, torch.bfloat16), (FLOAT16, torch.float16)):
        pieces = (piece for part in parts if part.dtype != dtype for piece in part.split(PACK_ROWS))
        if all(torch.equal(piece.to(dtype).float(), piece.float()) for piece in pieces):
            return form
    return FLOAT32


def pack_small(weights: NDArray[np.float32], tile: Tile, arena: Arena) -> Matrix:
    """[inputs, outputs], or one such for each expert, in float32.

    It makes no torch call: an adapter has hundreds, and they would wake threads beside a step.
    """
    (inputs, outputs), columns = weights.shape[-2:], tile.columns
    stack = weights.reshape(-1, inputs, outputs)
    whole, rest = divmod(outputs, columns)
    memory = arena.take(len(stack) * round_up(outputs, columns) * inputs, np.float32)
    panels = memory.reshape(len(stack), -1, inputs, columns)
    filled = stack[..., : whole * columns].reshape(len(stack), inputs, whole, columns)
    panels[:, :whole] = filled.transpose(0, 2, 1, 3)
    panels[:, whole:, :, :rest] = stack[:, None, :, whole * columns :]
    product = product_address(tile, Layout.FLOAT32)
    return Matrix(product, address_of(memory), 4 * inputs * columns, panels.shape[1], inputs)


class KVType(NamedTuple):
    """The numbers in a page."""

    dtype: torch.dtype
    layout: Layout


KV_FLOAT32, KV_FLOAT16 = (
    KVType(torch.float32, Layout.FLOAT32),
    KVType(torch.float16, Layout.FLOAT16),
)


@dataclass(frozen=True)
class Precision:
    """What the settings ask for. Embeddings, routers and adapters always keep their values."""

    weights: WeightFormat | None = None  # None: each tensor's own `exact_format`
    kv: KVType = KV_FLOAT32


# By TOKENLINE_QUANTIZATION. Beside 8-bit weights, float16 keys lose nothing that counts.
PRECISIONS = {None: Precision(), "int8": Precision(INT8, KV_FLOAT16)}
