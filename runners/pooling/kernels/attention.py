"""The kernel for attention in which every token sees its whole job."""

import math
from typing import NamedTuple

from ...pytorch.backends.cpu.matrix import Matrix, multiply
from ...pytorch.backends.cpu.native import (
    Buffer,
    Floats,
    Product,
    cell,
    copy,
    corner,
    exp_negative,
    f32,
    floats,
    helper,
    larger,
    read,
    round_up,
)

QUERY_ROWS = 24  # that attend at a time, so that their scores stay in the L1 cache
RUN = 32  # loops over scores take whole runs of this many, and so have no slow tail
MASKED = f32(-1e30)


class Span(NamedTuple):
    """One job's rows."""

    row: int
    rows: int


class Attend(NamedTuple):
    spans: int  # the address of a table of `Span`s
    heads: int
    head_dim: int
    product: Product  # for float32
    columns: int  # of a panel
    context_length: int
    # MPNet's bias by the key's distance from the query: [heads, 2 * context_length - 1], if any.
    distance_bias: Floats
    queries: Buffer
    keys: Buffer
    values: Buffer
    # If set, only each job's first token attends, and its result goes to the row of its job.
    only_first: bool
    y: Buffer


def scratch_bytes(context_length: int, head_dim: int) -> int:
    length, width = round_up(context_length, RUN), round_up(head_dim, RUN)
    return 4 * (2 * length * width + QUERY_ROWS * (length + 16 + width + 16))


@helper
def _pack_keys(op: Attend, keys: Buffer, length: int, target: int) -> Matrix:
    """As weights with an output for each token."""
    columns, dim = op.columns, op.head_dim
    panels, scale = (length + columns - 1) // columns, f32(1 / math.sqrt(dim))
    for token in range(panels * columns):
        key = floats(cell(keys, min(token, length - 1), 0))
        column = floats(target + 4 * (token // columns * dim * columns + token % columns))
        for i in range(dim):
            column[i * columns] = key[i] * scale
    return Matrix(op.product, target, 4 * dim * columns, panels, dim)


@helper
def _pack_values(op: Attend, values: Buffer, length: int, target: int) -> Matrix:
    """As weights with an input for each token. The last panel may run on into the next head."""
    columns = op.columns
    panels = (op.head_dim + columns - 1) // columns
    for panel in range(panels):
        for token in range(length):
            step = target + 4 * (panel * length + token) * columns
            copy(cell(values, token, panel * columns), step, columns)
    return Matrix(op.product, target, 4 * length * columns, panels, length)


@helper
def _exponentiate(address: int, length: int, padded: int) -> float:
    """Turn scores into the numerators of their softmax, and return its denominator."""
    scores, top, total = floats(address), MASKED, f32(0)
    for i in range(length, padded):
        scores[i] = MASKED
    for i in range(padded):
        top = larger(top, scores[i])
    for i in range(padded):
        scores[i] = exp_negative(scores[i] - top)
        total += scores[i]
    return float(total)


def attend(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is one head of one job."""
    op = read(Attend, operands, 0)
    dim, width = op.head_dim, (op.head_dim + RUN - 1) // RUN * RUN
    for item in range(first, last):
        job, head = item // op.heads, item % op.heads
        row, length = read(Span, op.spans, job)
        padded = (length + RUN - 1) // RUN * RUN
        keys = _pack_keys(op, corner(op.keys, row, head * dim), length, scratch)
        values_at = scratch + 4 * padded * width
        values = _pack_values(op, corner(op.values, row, head * dim), length, values_at)
        scores = Buffer(values_at + 4 * padded * width, 4 * (padded + 16))
        sums = Buffer(cell(scores, QUERY_ROWS, 0), 4 * (width + 16))  # each ends with its divisor
        y = corner(op.y, job if op.only_first else row, head * dim)

        num_queries = 1 if op.only_first else length
        for done in range(0, num_queries, QUERY_ROWS):
            count = min(QUERY_ROWS, num_queries - done)
            multiply(corner(op.queries, row + done, head * dim), count, keys, scores, 0, 0)
            for query in range(count):
                if op.distance_bias:
                    level = head * (2 * op.context_length - 1) + op.context_length - 1
                    bias = floats(op.distance_bias + 4 * (level - done - query))
                    for i in range(length):
                        floats(cell(scores, query, 0))[i] += bias[i]
                total = _exponentiate(cell(scores, query, 0), length, padded)
                floats(cell(sums, query, 0))[width] = total
            multiply(scores, count, values, sums, 0, 0)
            for query in range(count):
                source, target = floats(cell(sums, query, 0)), floats(cell(y, done + query, 0))
                inverse = f32(1) / source[width]
                for i in range(dim):
                    target[i] = source[i] * inverse
