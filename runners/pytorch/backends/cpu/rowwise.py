"""Kernels whose item is one row."""

import math
from typing import NamedTuple

import numpy as np

from .matrix import Matrix, multiply
from .native import Buffer, cell, exp_negative, f32, floats, helper, larger, read, shorts, words
from .tables import Batch, Token


class Embed(NamedTuple):
    batch: int
    table: Matrix  # not int8; a tied head's own weights
    columns: int  # of a panel
    y: Buffer


def embed(operands: int, first: int, last: int, scratch: int) -> None:
    """Scratch: a panel in float32, and a cache line."""
    op = read(Embed, operands, 0)
    table, one, widened = op.table, Buffer(scratch, 0), Buffer(scratch + 64, 0)
    floats(one.address)[0] = 1
    for row in range(first, last):
        token = read(Token, read(Batch, op.batch, 0).tokens, row).id
        # Multiplying by one, with each step taken as a panel, widens any format.
        panel = table.address + token // op.columns * table.panel_bytes
        steps = Matrix(table.product, panel, table.panel_bytes // table.depth, table.depth, 1)
        multiply(one, 1, steps, widened, 0, 1024)
        column, y = floats(cell(widened, 0, token % op.columns)), floats(cell(op.y, row, 0))
        for i in range(table.depth):
            y[i] = column[i * op.columns]


class Angles(NamedTuple):
    batch: int
    frequencies: int
    pairs: int
    scale: float
    y: Buffer  # the cosines, then the sines


def angles(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Angles, operands, 0)
    for row in range(first, last):
        position = f32(read(Token, read(Batch, op.batch, 0).tokens, row).position)
        y = floats(cell(op.y, row, 0))
        for i in range(op.pairs):
            angle = position * floats(op.frequencies)[i]  # rounded as transformers rounds it
            y[i], y[op.pairs + i] = math.cos(angle) * op.scale, math.sin(angle) * op.scale


@helper
def normalise(source: int, target: int, width: int, gains: int, epsilon: float) -> None:
    x, y, squares = floats(source), floats(target), f32(0)
    for i in range(width):
        squares += x[i] * x[i]
    scale = f32(1 / math.sqrt(squares / width + epsilon))
    for i in range(width):
        y[i] = x[i] * scale * floats(gains)[i]


class Norm(NamedTuple):
    x: Buffer
    y: Buffer
    width: int
    gains: int
    epsilon: float
    gathers: int = 0  # a batch, to put the rows in the order of its logits


def norm(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Norm, operands, 0)
    for row in range(first, last):
        source = words(read(Batch, op.gathers, 0).logit_rows)[row] if op.gathers else row
        normalise(cell(op.x, source, 0), cell(op.y, row, 0), op.width, op.gains, op.epsilon)


class Swiglu(NamedTuple):
    gate: Buffer
    up: Buffer
    y: Buffer
    width: int


def swiglu(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Swiglu, operands, 0)
    for row in range(first, last):
        gate, up = floats(cell(op.gate, row, 0)), floats(cell(op.up, row, 0))
        y = floats(cell(op.y, row, 0))
        for i in range(op.width):
            small = exp_negative(-abs(gate[i]))
            y[i] = gate[i] * up[i] * (small if gate[i] < 0 else f32(1)) / (f32(1) + small)


class Quantize(NamedTuple):
    x: Buffer
    y: Buffer  # int16, padded to a pair, then the row's scale
    width: int


def quantize(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Quantize, operands, 0)
    pairs = (op.width + 1) // 2
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), shorts(cell(op.y, row, 0))
        largest, total = f32(1e-20), f32(0)
        for i in range(op.width):
            largest, total = larger(largest, abs(x[i])), total + abs(x[i])
        # The second bound keeps a dot product with weights up to 127 inside an int32.
        scale = max(largest / f32(32700), total / f32(2**24 - op.width))
        inverse = f32(1) / scale
        y[2 * pairs - 1] = 0
        for i in range(op.width):
            y[i] = np.int32(x[i] * inverse + (f32(-0.5) if x[i] < 0 else f32(0.5)))
        floats(cell(op.y, row, pairs))[0] = scale
