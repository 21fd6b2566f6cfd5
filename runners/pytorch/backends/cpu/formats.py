"""How weights lie in panels, and the form of the rows that each format multiplies."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....quotas import usable_cpus
from ...checkpoints import Weight
from ...checkpoints.blocks import BlockType, Quantized
from .activations import BFLOAT16_ROWS, INT8_ROWS, ActivationFormat
from .arena import Arena
from .block_tile import block_product_address, block_widen_address
from .block_types import lone_float16_at
from .matrix import Matrix
from .native import Product, Widen, address_of, round_up
from .tile import Layout, product_address
from .vectors import Tile

PACK_ROWS = 1024  # packed at a time, which bounds the temporary copies; whole panels
Piece = tuple[Tensor, Tensor]  # some panels, and the rows that go into them


class WeightFormat(ABC):
    """Packs weights into the panels that one product reads."""

    name: str
    activations: ActivationFormat | None = None

    def pack(self, parts: Sequence[Weight], tile: Tile, arena: Arena) -> Matrix:
        """Stack weights, each from the start of a panel."""
        depth, panel_bytes = self.panel_size(parts[0].shape[1], tile)
        count = sum(-(-len(part) // tile.columns) for part in parts)
        memory = arena.take(count * panel_bytes, np.uint8)
        panels = torch.from_numpy(memory).view(count, panel_bytes)
        self._fill_all(self._pieces(parts, panels, tile))
        return Matrix(self._product(tile), address_of(memory), panel_bytes, count, depth)

    def _pieces(self, parts: Sequence[Weight], panels: Tensor, tile: Tile) -> Iterator[Piece]:
        filled = 0
        for part in parts:
            for rows in map(self._rows, part.split(PACK_ROWS)):
                if missing := -len(rows) % tile.columns:
                    rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
                rows = rows.reshape(-1, tile.columns, rows.shape[1])
                yield panels[filled : filled + len(rows)], rows
                filled += len(rows)

    def _fill_all(self, pieces: Iterator[Piece]) -> None:
        for piece in pieces:
            self.fill(*piece)

    def widen(self, tile: Tile) -> Widen:
        """What an embedding needs to read a panel. Floats need nothing."""
        return Widen(0)

    @abstractmethod
    def _product(self, tile: Tile) -> Product: ...

    @abstractmethod
    def panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        """How many steps a panel has, and its size in bytes."""

    @abstractmethod
    def _rows(self, piece: Weight) -> Tensor: ...

    @abstractmethod
    def fill(self, panels: Tensor, rows: Tensor) -> None:
        """panels: uint8 [count, panel_bytes]; rows: [count, columns, the length of a row]."""


class FloatFormat(WeightFormat):
    """A float for each weight."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self.layout, self.dtype, self.name = layout, dtype, str(dtype).removeprefix("torch.")

    def _product(self, tile: Tile) -> Product:
        return product_address(tile, self.layout)

    def panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        return inputs, inputs * self.layout.step_bytes(tile)

    def _rows(self, piece: Weight) -> Tensor:
        return piece if isinstance(piece, Tensor) else piece.float()

    def fill(self, panels: Tensor, rows: Tensor) -> None:
        count, columns, inputs = rows.shape
        panels.view(self.dtype).view(count, inputs, columns).copy_(rows.transpose(1, 2))


class _Bfloat16(FloatFormat):
    def fill(self, panels: Tensor, rows: Tensor) -> None:
        count, _, inputs = rows.shape
        steps = panels.view(self.dtype).view(count, inputs, -1, 2)
        for half, vector in enumerate(rows.chunk(2, dim=1)):
            steps[..., half].copy_(vector.transpose(1, 2))


class _Bfloat16Pairs(FloatFormat):
    activations = BFLOAT16_ROWS

    def panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        return super().panel_size(-(-inputs // 2), tile)

    def fill(self, panels: Tensor, rows: Tensor) -> None:
        count, columns, inputs = rows.shape
        even = torch.nn.functional.pad(rows.to(self.dtype), (0, inputs % 2)).contiguous()
        steps = panels.view(torch.int32).view(count, -1, columns)
        steps.copy_(even.view(torch.int32).transpose(1, 2))


class _BlockFormat(WeightFormat):
    """Quantized blocks, with every bit kept. `block_types.py` describes the layout."""

    activations = INT8_ROWS

    def __init__(self, kind: BlockType) -> None:
        self.kind, self.name = kind, kind.name

    def widen(self, tile: Tile) -> Widen:
        return block_widen_address(tile, self.kind)

    def _product(self, tile: Tile) -> Product:
        return block_product_address(tile, self.kind)

    def panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        depth = inputs // self.kind.inputs
        return depth, depth * tile.columns * self.kind.size_bytes

    def _rows(self, piece: Weight) -> Tensor:
        assert isinstance(piece, Quantized)
        return piece.blocks

    def _fill_all(self, pieces: Iterator[Piece]) -> None:
        # Unlike torch, numpy copies on one core.
        with ThreadPoolExecutor(usable_cpus()) as pool:
            for future in [pool.submit(self.fill, *piece) for piece in pieces]:
                future.result()

    def fill(self, panels: Tensor, rows: Tensor) -> None:
        # In numpy, as torch cannot view words that are not aligned.
        (count, columns, _), size = rows.shape, self.kind.size_bytes
        stored = rows.contiguous().numpy().reshape(count, columns, -1, size).transpose(0, 2, 1, 3)
        packed = panels.numpy().reshape(count, -1, columns * size)
        if (lone := lone_float16_at(self.kind)) is not None:
            halves = stored[..., lone : lone + 2].view(np.int16)
            packed[..., -2 * columns :].view(np.int16)[:] = halves[..., 0]
            stored, packed = (
                stored[..., :-2] if lone else stored[..., 2:],
                packed[..., : -2 * columns],
            )
        words = packed.view(np.int32).reshape(count, packed.shape[1], -1, columns)
        words[:] = stored.view(np.int32).swapaxes(2, 3)


FLOAT32 = FloatFormat(Layout.FLOAT32, torch.float32)
FLOAT16 = FloatFormat(Layout.FLOAT16, torch.float16)
BFLOAT16 = _Bfloat16(Layout.BFLOAT16, torch.bfloat16)
BFLOAT16_PAIRS = _Bfloat16Pairs(Layout.BFLOAT16_PAIRS, torch.bfloat16)
block_format = functools.cache(_BlockFormat)


def exact_format(parts: Sequence[Weight]) -> FloatFormat:
    """The narrowest float that holds every weight unchanged."""
    for form in (BFLOAT16, FLOAT16):
        others = (x for x in parts if not (isinstance(x, Tensor) and x.dtype == form.dtype))
        pieces = (piece.float() for part in others for piece in part.split(PACK_ROWS))
        if all(torch.equal(piece.to(form.dtype).float(), piece) for piece in pieces):
            return form
    return FLOAT32


def pack_small(weights: NDArray[np.float32], tile: Tile, arena: Arena, may_round: bool) -> Matrix:
    """[inputs, outputs], or one such for each expert; in bfloat16 if that is exact, or allowed.

    It makes no torch call: an adapter has hundreds, and they would wake threads beside a step.
    """
    (inputs, outputs), columns = weights.shape[-2:], tile.columns
    stack = np.zeros((weights.size // (inputs * outputs), inputs, round_up(outputs, columns)), "f4")
    stack[..., :outputs] = weights
    bits, layout = stack.view(np.uint32).reshape(len(stack), inputs, -1, columns), Layout.FLOAT32
    if may_round or not (bits & 0xFFFF).any():
        first, second = np.split((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 2, axis=-1)
        bits, layout = first | second << 16, Layout.BFLOAT16
    panels = bits.swapaxes(1, 2)
    memory = arena.take(panels.size, np.uint32)
    memory.reshape(panels.shape)[:] = panels
    product, panel_bytes = product_address(tile, layout), inputs * layout.step_bytes(tile)
    return Matrix(product, address_of(memory), panel_bytes, panels.shape[1], inputs)
