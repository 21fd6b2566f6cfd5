"""Kernels for all that a layer does besides attention. An item is a block of rows.

A block goes through one layer's output, norms and MLP, and on into the next layer's queries, keys
and values, while its rows stay in the core's cache.
"""

import math
from typing import NamedTuple

from ...pytorch.backends.cpu.matrix import NO_MATRIX, Matrix, multiply
from ...pytorch.backends.cpu.native import (
    NO_FLOATS,
    Buffer,
    Floats,
    cell,
    corner,
    f32,
    floats,
    helper,
    read,
)
from .fixed_point import round_row

BLOCK_ROWS = 48  # at most


class Linear(NamedTuple):
    """y = (x @ weight.T + x @ a @ b) * scale + bias. Only an adapter has `a`, `b` and `scale`."""

    weight: Matrix
    inputs: int
    outputs: int
    bias: Floats
    a: Matrix = NO_MATRIX
    b: Matrix = NO_MATRIX
    scale: Floats = NO_FLOATS


class Norm(NamedTuple):
    """A LayerNorm's weights."""

    gains: Floats
    bias: Floats
    epsilon: float


class Layer(NamedTuple):
    """One layer's weights, as the base model or one adapter has them."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class Block(NamedTuple):
    """Neighbouring rows that have one adapter."""

    row: int
    rows: int
    layers: int  # the address of that adapter's table of `Layer`s


class Rows(NamedTuple):
    """The operands of both kernels."""

    blocks: int  # the address of a table of `Block`s
    layer: int
    is_fixed_point: bool
    scratch_row_bytes: int  # scratch memory is three blocks of such rows
    hidden: Buffer
    attended: Buffer
    queries: Buffer
    keys: Buffer
    values: Buffer


@helper
def _scratch(op: Rows, scratch: int, index: int) -> Buffer:
    return Buffer(scratch + index * BLOCK_ROWS * op.scratch_row_bytes, op.scratch_row_bytes)


@helper
def _for_product(op: Rows, x: Buffer, rows: int, width: int, scratch: int) -> Buffer:
    """The rows in the form that the weights multiply."""
    if not op.is_fixed_point:
        return x
    rounded = Buffer(scratch, 64 * ((2 * width + 8 + 63) // 64 | 1))  # odd, to spread cache sets
    for row in range(rows):
        round_row(cell(x, row, 0), cell(rounded, row, 0), width)
    return rounded


@helper
def _linear(linear: Linear, x: Buffer, prepared: Buffer, rows: int, y: Buffer, low: Buffer) -> None:
    multiply(prepared, rows, linear.weight, y, 0, linear.weight.panel_bytes)
    if linear.a.panels:
        multiply(x, rows, linear.a, low, 0, linear.a.panel_bytes)
        multiply(low, rows, linear.b, y, 1, linear.b.panel_bytes)
    for row in range(rows):
        out = floats(cell(y, row, 0))
        if linear.scale:
            for i in range(linear.outputs):
                out[i] *= floats(linear.scale)[i]
        for i in range(linear.outputs):
            out[i] += floats(linear.bias)[i]


@helper
def _add_and_norm(norm: Norm, hidden: Buffer, update: Buffer, rows: int, width: int) -> None:
    for row in range(rows):
        x, other = floats(cell(hidden, row, 0)), floats(cell(update, row, 0))
        total, squares = f32(0), f32(0)
        for i in range(width):
            x[i] += other[i]
            total += x[i]
        mean = total / f32(width)
        for i in range(width):
            squares += (x[i] - mean) * (x[i] - mean)
        scale = f32(1 / math.sqrt(squares / width + norm.epsilon))
        for i in range(width):
            x[i] = (x[i] - mean) * scale * floats(norm.gains)[i] + floats(norm.bias)[i]


@helper
def _gelu(address: int, width: int) -> None:
    """With Abramowitz and Stegun's formula 7.1.28 for erf, which is good to 3e-7."""
    x = floats(address)
    for i in range(width):
        size = abs(x[i])
        z = size * f32(math.sqrt(0.5))
        series = f32(0.0001520143) + z * (f32(0.0002765672) + z * f32(0.0000430638))
        series = f32(0.0422820123) + z * (f32(0.0092705272) + z * series)
        power = f32(1) + z * (f32(0.0705230784) + z * series)
        for _ in range(4):
            power *= power
        x[i] = f32(0.5) * (x[i] + size - size / power)


def project(operands: int, first: int, last: int, scratch: int) -> None:
    """The queries, keys and values of a layer."""
    op = read(Rows, operands, 0)
    for item in range(first, last):
        block = read(Block, op.blocks, item)
        layer, rows = read(Layer, block.layers, op.layer), block.rows
        x, low = corner(op.hidden, block.row, 0), _scratch(op, scratch, 1)
        prepared = _for_product(op, x, rows, layer.query.inputs, scratch)
        for linear, y in (
            (layer.query, op.queries),
            (layer.key, op.keys),
            (layer.value, op.values),
        ):
            _linear(linear, x, prepared, rows, corner(y, block.row, 0), low)


def finish_layer(operands: int, first: int, last: int, scratch: int) -> None:
    """All that follows attention. It leaves the layer's output in `hidden`."""
    op = read(Rows, operands, 0)
    low, inner = _scratch(op, scratch, 1), _scratch(op, scratch, 2)
    for item in range(first, last):
        block = read(Block, op.blocks, item)
        layer, rows = read(Layer, block.layers, op.layer), block.rows
        width, inner_width = layer.up.inputs, layer.up.outputs
        hidden, x = corner(op.hidden, block.row, 0), corner(op.attended, block.row, 0)
        update = corner(op.queries, block.row, 0)  # attention is done with them

        _linear(layer.output, x, _for_product(op, x, rows, width, scratch), rows, update, low)
        _add_and_norm(layer.attention_norm, hidden, update, rows, width)

        _linear(layer.up, hidden, _for_product(op, hidden, rows, width, scratch), rows, inner, low)
        for row in range(rows):
            _gelu(cell(inner, row, 0), inner_width)
        prepared = _for_product(op, inner, rows, inner_width, scratch)
        _linear(layer.down, inner, prepared, rows, update, low)
        _add_and_norm(layer.mlp_norm, hidden, update, rows, width)
