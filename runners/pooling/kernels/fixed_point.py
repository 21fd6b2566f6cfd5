"""Products in 16-bit integers, of which x86 does twice as many in a cycle as of float32.

Each row of inputs and of weights is scaled to a Euclidean length of `LENGTH`, and rounded. No
dot product can then exceed `LENGTH` squared, so a whole row adds up in 32 bits with no rescaling
on the way. The error is about that of float16.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from ...pytorch.backends.cpu.cache import compiled
from ...pytorch.backends.cpu.formats import WeightFormat
from ...pytorch.backends.cpu.native import Product, f32, floats, helper, primitive, shorts
from ...pytorch.backends.cpu.tile import inlined
from ...pytorch.backends.cpu.vectors import LINE_BYTES, Tile, Value, Vectors
from ...pytorch.checkpoints import Weight

LENGTH = 32766
_TINY = 1e-30  # in place of a length of 0


class FixedPoint(WeightFormat):
    """A step of a panel holds two codes for each column. A last one holds the columns' scales."""

    name = "int16"

    def _product(self, tile: Tile) -> Product:
        return _product_address(tile)

    def panel_size(self, inputs: int, tile: Tile) -> tuple[int, int]:
        depth = -(-inputs // 2)
        return depth, (depth + 1) * tile.columns * 4

    def _rows(self, piece: Weight) -> Tensor:
        return piece.float()

    def fill(self, panels: Tensor, rows: Tensor) -> None:
        count, columns, inputs = rows.shape
        scales = rows.norm(dim=2, keepdim=True).clamp(min=_TINY) / LENGTH
        codes = functional.pad((rows / scales).round().to(torch.int16), (0, inputs % 2))
        words = torch.cat([codes.view(torch.int32), scales.view(torch.int32)], dim=2)
        panels.view(torch.int32).view(count, -1, columns).copy_(words.transpose(1, 2))


FIXED_POINT = FixedPoint()


@primitive
def _nearest(_: Any, value: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.rint", [args[0].type]), args)

    return types.float32(types.float32), generate


@helper
def round_row(source: int, target: int, width: int) -> None:
    """Write a row as the product takes it: whole pairs of codes, and then its float32 scale."""
    x, codes, squares = floats(source), shorts(target), f32(_TINY)
    for i in range(width):
        squares += x[i] * x[i]
    scale = f32(math.sqrt(squares) / LENGTH)
    inverse = f32(1) / scale
    codes[width - 1 | 1] = 0
    for i in range(width):
        codes[i] = np.int32(_nearest(x[i] * inverse))
    floats(target)[(width + 1) // 2] = scale


def _emit_tile(v: Vectors, rows: int, args: Sequence[Value]) -> None:
    """y = x @ w.T, for this many rows and one panel."""
    x, x_bytes, w, depth, y, y_bytes, ahead, pace = args
    b, step_bytes = v.b, 4 * v.tile.columns
    places = list(itertools.product(range(rows), (0, 1)))
    sums = {place: cgutils.alloca_once_value(b, v.ints(None)) for place in places}
    inputs = [v.offset(x, x_bytes, row) for row in range(rows)]

    def step_at(index: Value, kind: Any) -> list[Value]:
        step = v.offset(w, index, step_bytes)
        return [v.load(v.offset(step, half, 4 * v.lanes), kind) for half in (0, 1)]

    with cgutils.for_range(b, depth) as loop:
        for line in range(0, step_bytes, LINE_BYTES):
            v.prefetch(v.offset(v.offset(ahead, line), loop.index, pace))
        weights = step_at(loop.index, v.ints)
        for row in range(rows):
            pair = v.splat(v.offset(inputs[row], loop.index, 4), v.ints)
            for half in (0, 1):
                total = b.add(b.load(sums[row, half]), v.short_dot(pair, weights[half]))
                b.store(total, sums[row, half])

    column_scales = step_at(depth, v.floats)
    for row, half in places:
        scale = b.fmul(v.splat(v.offset(inputs[row], depth, 4), v.floats), column_scales[half])
        result = b.fmul(b.sitofp(b.load(sums[row, half]), v.floats), scale)
        v.store(result, v.offset(v.offset(y, y_bytes, row), half, 4 * v.lanes))


@functools.cache
def _product_address(tile: Tile) -> Product:
    """The function behind `matrix.multiply`. It cannot add to `y`."""
    height, step_bytes = tile.rows, 4 * tile.columns
    whole_tile, one_row = inlined(_emit_tile, tile, height), inlined(_emit_tile, tile, 1)

    def product(
        x: int, x_bytes: int, rows: int,
        w: int, w_bytes: int, panels: int, depth: int,
        y: int, y_bytes: int, _add: int, ahead: int,
    ) -> None:  # fmt: skip
        # The passes over a panel share the prefetching of the next, so memory never rests.
        passes = max(1, rows // height)
        pace = (step_bytes + passes - 1) // passes
        for _ in range(panels):
            row, coming = 0, w + ahead
            while row < rows:
                source, target = x + row * x_bytes, y + row * y_bytes
                if rows - row >= height:
                    whole_tile((source, x_bytes, w, depth, target, y_bytes, coming, pace))
                    row, coming = row + height, coming + depth * pace
                else:
                    one_row((source, x_bytes, w, depth, target, y_bytes, w, 0))
                    row += 1
            w, y = w + w_bytes, y + step_bytes

    product.__qualname__ = f"product_int16_{tile.rows}x{tile.columns}"
    return Product(compiled(product, keeps_order=True).address)
