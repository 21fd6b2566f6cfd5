"""Kernels that work on each row by itself: rope, norms, activations, sums and products.

Each kernel follows the record that holds its operands. An item is a row.
"""

import math
from typing import NamedTuple

from .linear import ModuleUpdate
from .native import (
    Buffer,
    Floats,
    cell,
    copy,
    f32,
    floats,
    read,
    sigmoid,
    words,
)
from .records import Batch, BatchAddress, features_of, token_at


class Angles(NamedTuple):
    batch: BatchAddress
    frequencies: Floats
    long_frequencies: Floats
    axes: Floats  # for multimodal rope, each pair's index in a `Placement`; or none
    pairs: int
    scale: float
    y: Buffer  # the cosines, then the sines


def angles(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Angles, operands, 0)
    for row in range(first, last):
        token, y = token_at(op.batch, row), floats(cell(op.y, row, 0))
        frequencies = floats(op.long_frequencies if token.is_long else op.frequencies)
        for i in range(op.pairs):
            position = token.position
            if op.axes and token.placement:
                position = words(token.placement)[int(floats(op.axes)[i])]
            angle = f32(position) * frequencies[i]  # rounded as transformers rounds it
            y[i], y[op.pairs + i] = math.cos(angle) * op.scale, math.sin(angle) * op.scale


class Rotate(NamedTuple):
    x: Buffer
    angles: Buffer
    heads: int
    head_dim: int
    pairs: int
    y: Buffer


def rotate(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Rotate, operands, 0)
    pairs = op.pairs
    for row in range(first, last):
        cos, sin = floats(cell(op.angles, row, 0)), floats(cell(op.angles, row, pairs))
        for head in range(op.heads):
            x, y = cell(op.x, row, head * op.head_dim), cell(op.y, row, head * op.head_dim)
            low, high = floats(x), floats(x + 4 * pairs)
            for i in range(pairs):
                floats(y)[i] = low[i] * cos[i] - high[i] * sin[i]
            for i in range(pairs):
                floats(y + 4 * pairs)[i] = high[i] * cos[i] + low[i] * sin[i]
            copy(x + 8 * pairs, y + 8 * pairs, op.head_dim - 2 * pairs)


class Norm(NamedTuple):
    batch: BatchAddress
    x: Buffer
    groups: int
    size: int
    gains: Floats
    module: int  # its place in an adapter's table; -1 for none
    epsilon: float
    y: Buffer


def norm(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Norm, operands, 0)
    for row in range(first, last):
        gains, updates = op.gains, token_at(op.batch, row).updates
        if updates and op.module >= 0 and read(ModuleUpdate, updates, op.module).scale:
            gains = read(ModuleUpdate, updates, op.module).scale
        for group in range(op.groups):
            x, y = (
                floats(cell(op.x, row, group * op.size)),
                floats(cell(op.y, row, group * op.size)),
            )
            squares = f32(0)
            for i in range(op.size):
                squares += x[i] * x[i]
            scale = f32(1 / math.sqrt(squares / op.size + op.epsilon))
            for i in range(op.size):
                y[i] = x[i] * scale * floats(gains)[i]


class Curve(NamedTuple):
    """The coefficients that let one kernel compute every activation function.

    y = (constant + slope * x) * sigmoid(linear * x + cubic * x ** 3)
    """

    constant: float = 0.0
    slope: float = 1.0
    linear: float = 1.0
    cubic: float = 0.0


CURVES = {
    "silu": Curve(),
    "sigmoid": Curve(constant=1.0, slope=0.0),
    "gelu_tanh": Curve(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi)),
}


class Activate(NamedTuple):
    x: Buffer
    width: int
    curve: Curve
    y: Buffer


def activate(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Activate, operands, 0)
    constant, slope = f32(op.curve.constant), f32(op.curve.slope)
    linear, cubic = f32(op.curve.linear), f32(op.curve.cubic)
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), floats(cell(op.y, row, 0))
        for i in range(op.width):
            y[i] = (constant + slope * x[i]) * sigmoid(x[i] * (linear + cubic * x[i] * x[i]))


class Pair(NamedTuple):
    x: Buffer
    other: Buffer
    width: int
    y: Buffer


def add(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Pair, operands, 0)
    for row in range(first, last):
        x, other = floats(cell(op.x, row, 0)), floats(cell(op.other, row, 0))
        for i in range(op.width):
            floats(cell(op.y, row, 0))[i] = x[i] + other[i]


def times(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Pair, operands, 0)
    for row in range(first, last):
        x, other = floats(cell(op.x, row, 0)), floats(cell(op.other, row, 0))
        for i in range(op.width):
            floats(cell(op.y, row, 0))[i] = x[i] * other[i]


def times_column(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Pair, operands, 0)
    for row in range(first, last):
        x, factor = floats(cell(op.x, row, 0)), floats(cell(op.other, row, 0))[0]
        for i in range(op.width):
            floats(cell(op.y, row, 0))[i] = x[i] * factor


class AddFeatures(NamedTuple):
    batch: BatchAddress
    x: Buffer
    width: int
    part: int
    y: Buffer


def add_features(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(AddFeatures, operands, 0)
    for row in range(first, last):
        copy(cell(op.x, row, 0), cell(op.y, row, 0), op.width)
        features = features_of(token_at(op.batch, row))
        if features:
            for i in range(op.width):
                floats(cell(op.y, row, 0))[i] += floats(features)[op.part * op.width + i]


class PositionFactor(NamedTuple):
    batch: BatchAddress
    beta: float
    period: int
    y: Buffer  # one column


def position_factor(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(PositionFactor, operands, 0)
    for row in range(first, last):
        periods = token_at(op.batch, row).position // op.period
        floats(cell(op.y, row, 0))[0] = 1 + op.beta * math.log(1 + periods)


class Pick(NamedTuple):
    x: Buffer
    groups: int
    stride: int  # from one group's columns to the next one's
    size: int
    y: Buffer


def pick(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Pick, operands, 0)
    for row in range(first, last):
        for group in range(op.groups):
            copy(cell(op.x, row, group * op.stride), cell(op.y, row, group * op.size), op.size)


class Gather(NamedTuple):
    batch: BatchAddress
    x: Buffer
    width: int
    y: Buffer


def gather(operands: int, first: int, last: int, _scratch: int) -> None:
    """Fill each row from its source row. It reads other rows, so it must be first in its phase."""
    op = read(Gather, operands, 0)
    for row in range(first, last):
        source = words(read(Batch, op.batch, 0).sources)[row]
        copy(cell(op.x, source, 0), cell(op.y, row, 0), op.width)


class Cap(NamedTuple):
    y: Buffer
    width: int
    scale: float
    softcap: float  # 0 for none


def cap(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Cap, operands, 0)
    scale, softcap = f32(op.scale), f32(op.softcap)
    for row in range(first, last):
        y = floats(cell(op.y, row, 0))
        if softcap:
            for i in range(op.width):
                y[i] = softcap * (f32(2) * sigmoid(y[i] * (f32(2) * scale / softcap)) - f32(1))
        else:
            for i in range(op.width):
                y[i] *= scale
