"""Kernels that turn rows of float32 into the form that a weight's product takes."""

from typing import NamedTuple

import numpy as np

from ...checkpoints.blocks import GROUP
from .block_tile import GROUP_BYTES, HALF_SUMS_AT, SCALE_AT, SUM_AT
from .native import (
    Buffer,
    Words,
    bfloat16_bits,
    cell,
    f32,
    floats,
    larger,
    read,
    shorts,
    signed_bytes,
    words,
)
from .threads import Kernel

_HALF = GROUP // 2


class Convert(NamedTuple):
    x: Buffer
    y: Buffer
    width: int


def to_int8(operands: int, first: int, last: int, _scratch: int) -> None:
    """Each group has a scale of its own, so an outlier costs only its neighbours precision."""
    op = read(Convert, operands, 0)
    for row in range(first, last):
        for group in range(op.width // GROUP):
            x, y = floats(cell(op.x, row, group * GROUP)), cell(op.y, row, 0) + group * GROUP_BYTES
            largest = f32(1e-30)
            for i in range(GROUP):
                largest = larger(largest, abs(x[i]))
            inverse, scale, codes = f32(127) / largest, largest / f32(127), signed_bytes(y)
            for i in range(GROUP):
                codes[i] = np.int32(np.rint(x[i] * inverse))
            low = high = f32(0)
            for i in range(_HALF):
                low, high = low + f32(codes[i]), high + f32(codes[_HALF + i])
            floats(y + SCALE_AT)[0], floats(y + SUM_AT)[0] = scale, scale * (low + high)
            floats(y + HALF_SUMS_AT)[0], floats(y + HALF_SUMS_AT)[1] = scale * low, scale * high


def to_bfloat16(operands: int, first: int, last: int, _scratch: int) -> None:
    """Padded to a whole pair."""
    op = read(Convert, operands, 0)
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), shorts(cell(op.y, row, 0))
        y[op.width - 1 | 1] = 0
        for i in range(op.width):
            y[i] = bfloat16_bits(x[i])


class Reorder(NamedTuple):
    x: Buffer
    order: Words
    width: int
    y: Buffer


def reorder(operands: int, first: int, last: int, _scratch: int) -> None:
    """For a weight whose columns are stored in another order."""
    op = read(Reorder, operands, 0)
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), floats(cell(op.y, row, 0))
        for i in range(op.width):
            y[i] = x[words(op.order)[i]]


class ActivationFormat(NamedTuple):
    """What a product takes its rows in, where that is not float32."""

    convert: Kernel  # its operands are a `Convert`
    inputs: int  # this many take
    size_bytes: int

    def cells(self, width: int) -> int:
        return -(-width // self.inputs) * self.size_bytes // 4


INT8_ROWS = ActivationFormat(to_int8, GROUP, GROUP_BYTES)
BFLOAT16_ROWS = ActivationFormat(to_bfloat16, 2, 4)
