"""Kernels for layers with a state. Each takes a span's tokens one at a time, in order, so the
result is the same however a sequence was cut into spans.
"""

import math
from typing import NamedTuple

from .native import (
    Buffer,
    Floats,
    cell,
    copy,
    exp_negative,
    f32,
    floats,
    helper,
    read,
    sigmoid,
)
from .records import Batch, BatchAddress, SpanRows

STRIP = 512  # columns that a convolution takes at a time


@helper
def _row(span: SpanRows, index: int) -> int:
    if index < span.context_rows:
        return span.context_row + index
    return span.logit_row + index - span.context_rows


@helper
def _zero(address: int, count: int) -> None:
    for i in range(count):
        floats(address)[i] = 0


class Convolve(NamedTuple):
    batch: BatchAddress
    x: Buffer
    width: int
    taps: int
    weights: Floats  # [taps + 1, width]: the oldest input's first, and the bias last
    states: Buffer  # a row holds [taps - 1, width]; position p is kept at p % (taps - 1)
    y: Buffer


def convolve(operands: int, first: int, last: int, _scratch: int) -> None:
    """An item is a strip of columns for one span."""
    op = read(Convolve, operands, 0)
    strips, kept = (op.width - 1) // STRIP + 1, op.taps - 1
    for item in range(first, last):
        span = read(SpanRows, read(Batch, op.batch, 0).span_rows, item // strips)
        column = item % strips * STRIP
        size = min(STRIP, op.width - column)
        weights = Buffer(op.weights + 4 * column, 4 * op.width)
        past = Buffer(cell(op.states, span.state, column), 4 * op.width)
        for index in range(span.context_rows + span.logit_rows):
            row, position = _row(span, index), span.start + index
            x, y = cell(op.x, row, column), cell(op.y, row, column)
            copy(cell(weights, op.taps, 0), y, size)
            for tap in range(max(0, kept - position), op.taps):
                source = floats(x if tap == kept else cell(past, (position + tap) % kept, 0))
                weight = floats(cell(weights, tap, 0))
                for i in range(size):
                    floats(y)[i] += weight[i] * source[i]
            if kept:
                copy(x, cell(past, position % kept, 0), size)


class Delta(NamedTuple):
    batch: BatchAddress
    q: Buffer
    k: Buffer
    v: Buffer
    a: Buffer
    b: Buffer
    heads: int
    group: int  # value heads for each head of keys
    key_dim: int
    value_dim: int
    rates: Floats  # exp(A_log)
    dt_bias: Floats
    states: Buffer  # a row holds [heads, value_dim, key_dim]
    y: Buffer


@helper
def _l2_normalize(source: int, target: int, size: int, length: float) -> None:
    squares = f32(0)
    for i in range(size):
        squares += floats(source)[i] * floats(source)[i]
    scale = f32(length / math.sqrt(squares + 1e-6))
    for i in range(size):
        floats(target)[i] = floats(source)[i] * scale


def delta_rule(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is one head for one span. Scratch: a query and a key."""
    op = read(Delta, operands, 0)
    size, cells = op.key_dim, op.key_dim * op.value_dim
    q, k = floats(scratch), floats(scratch + 4 * size)
    for item in range(first, last):
        span = read(SpanRows, read(Batch, op.batch, 0).span_rows, item // op.heads)
        head = item % op.heads
        state = Buffer(cell(op.states, span.state, head * cells), 4 * size)
        if span.start == 0:
            _zero(state.address, cells)
        for index in range(span.context_rows + span.logit_rows):
            row, column = _row(span, index), head // op.group * size
            _l2_normalize(cell(op.q, row, column), scratch, size, 1 / math.sqrt(size))
            _l2_normalize(cell(op.k, row, column), scratch + 4 * size, size, 1.0)
            step = floats(cell(op.a, row, head))[0] + floats(op.dt_bias)[head]
            softplus = max(step, f32(0)) + math.log1p(exp_negative(-abs(step)))
            decay = exp_negative(f32(-floats(op.rates)[head] * softplus))
            beta, overlap = sigmoid(floats(cell(op.b, row, head))[0]), f32(0)
            for i in range(size):
                overlap += q[i] * k[i]
            v = floats(cell(op.v, row, head * op.value_dim))
            y = floats(cell(op.y, row, head * op.value_dim))
            # Both products use the old state, so one pass over it serves the whole token.
            for j in range(op.value_dim):
                line, by_key, by_query = floats(cell(state, j, 0)), f32(0), f32(0)
                for i in range(size):
                    by_key += line[i] * k[i]
                    by_query += line[i] * q[i]
                change = beta * (v[j] - decay * by_key)
                y[j] = decay * by_query + overlap * change
                for i in range(size):
                    line[i] = decay * line[i] + change * k[i]
