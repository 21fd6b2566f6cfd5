"""The kernel for attention in which every token sees its whole job."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ...pytorch.backends.cpu.matrix import Matrix, multiply
from ...pytorch.backends.cpu.native import (
    Buffer,
    Floats,
    Product,
    cell,
    corner,
    f32,
    floats,
    helper,
    primitive,
    read,
    round_up,
)
from ...pytorch.backends.cpu.vectors import AVX2, LINE_BYTES, Vectors
from .softmax import exponentiate

QUERY_ROWS = 24  # that attend at a time, so that their scores stay in the L1 cache
WIDEST_PANEL = 32  # columns
PIECE = AVX2.lanes  # floats that move at a time; the columns of any panel are a multiple of it


class JobRows(NamedTuple):
    """One job's rows."""

    row: int
    rows: int


class Attend(NamedTuple):
    """The kernel's operands. Keys and values are read up to a panel past a job's rows and head."""

    spans: int  # the address of a table of `JobRows`
    items_per_job: int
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
    length, width = round_up(context_length, WIDEST_PANEL), round_up(head_dim, WIDEST_PANEL)
    return 4 * (2 * length * width + QUERY_ROWS * (length + 16 + width + 16))


@primitive
def _transpose_square(
    _: Any, source: Any, source_bytes: Any, target: Any, target_bytes: Any
) -> Any:
    """Of `PIECE` rows, which lie the given bytes apart."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        source, source_bytes, target, target_bytes = args
        v, half = Vectors(b, AVX2, ()), PIECE // 2
        rows = [v.load(v.offset(source, source_bytes, row), v.floats) for row in range(PIECE)]
        zipped = [lane + side for lane in range(PIECE) for side in (0, PIECE)]
        # Zipping the upper rows with the lower ones, log2(PIECE) times over, is a transpose.
        for _ in range(half.bit_length()):
            rows = [
                b.shuffle_vector(upper, lower, v.ints(lanes))
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for lanes in (zipped[:PIECE], zipped[PIECE:])
            ]
        for index, row in enumerate(rows):
            v.store(row, v.offset(target, target_bytes, index))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


@primitive
def _scale_piece(_: Any, source: Any, target: Any, factor: Any) -> Any:
    """A plain loop would spend longer on getting ready to vectorise than on a head's few floats."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        source, target, factor = args
        v = Vectors(b, AVX2, ())
        v.store(b.fmul(v.load(source, v.floats), v.repeat(factor)), target)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.float32), generate


@primitive
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        Vectors(b, AVX2, ()).prefetch(args[0])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@helper
def _copy_scaled(source: int, target: int, count: int, factor: np.float32) -> None:
    whole = count - count % PIECE
    for i in range(0, whole, PIECE):
        _scale_piece(source + 4 * i, target + 4 * i, factor)
    for i in range(whole, count):
        floats(target)[i] = floats(source)[i] * factor


@helper
def _pack_keys(op: Attend, keys: Buffer, length: int, target: int, width: int) -> Matrix:
    """As weights with an output for each token."""
    columns, panel_bytes = op.columns, 4 * width * op.columns
    panels = (length + columns - 1) // columns
    for panel in range(panels):
        steps = Buffer(target + panel * panel_bytes, 4 * columns)
        for column in range(0, columns, PIECE):
            for i in range(0, op.head_dim, PIECE):
                source = cell(keys, panel * columns + column, i)
                _transpose_square(source, keys.row_bytes, cell(steps, i, column), steps.row_bytes)
    return Matrix(op.product, target, panel_bytes, panels, op.head_dim)


@helper
def _pack_values(op: Attend, values: Buffer, length: int, target: int) -> Matrix:
    """As weights with an input for each token."""
    columns = op.columns
    panels = (op.head_dim + columns - 1) // columns
    for panel in range(panels):
        for token in range(length):
            step = target + 4 * (panel * length + token) * columns
            _copy_scaled(cell(values, token, panel * columns), step, columns, f32(1))
    return Matrix(op.product, target, 4 * length * columns, panels, length)


@helper
def _add_distance_bias(op: Attend, scores: int, length: int, head: int, position: int) -> None:
    level = head * (2 * op.context_length - 1) + op.context_length - 1
    bias = floats(op.distance_bias + 4 * (level - position))
    unscale = f32(math.sqrt(op.head_dim))  # the softmax scales the scores, and must not the bias
    for i in range(length):
        floats(scores)[i] += bias[i] * unscale


@helper
def _attend_head(op: Attend, job: int, head: int, scratch: int) -> None:
    dim, scale = op.head_dim, f32(1 / math.sqrt(op.head_dim))
    row, length = read(JobRows, op.spans, job)
    width = (dim + WIDEST_PANEL - 1) // WIDEST_PANEL * WIDEST_PANEL
    padded = (length + WIDEST_PANEL - 1) // WIDEST_PANEL * WIDEST_PANEL
    keys = _pack_keys(op, corner(op.keys, row, head * dim), length, scratch, width)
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
            # A head is a sliver of each row, a pattern that the CPU does not fetch ahead by itself.
            for column in range(0, dim, LINE_BYTES // 4):
                _prefetch(cell(y, done + query, column))
                for states in (op.queries, op.keys, op.values):
                    _prefetch(cell(states, row + done + query, (head + 1) * dim + column))
            if op.distance_bias:
                _add_distance_bias(op, cell(scores, query, 0), length, head, done + query)
            total = exponentiate(cell(scores, query, 0), length, scale)
            floats(cell(sums, query, 0))[width] = total
        multiply(scores, count, values, sums, 0, 0)
        for query in range(count):
            source = cell(sums, query, 0)
            _copy_scaled(source, cell(y, done + query, 0), dim, f32(1) / floats(source)[width])


def attend(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is some neighbouring heads of one job."""
    op = read(Attend, operands, 0)
    parts = op.items_per_job
    for item in range(first, last):
        job, part = item // parts, item % parts
        for head in range(part * op.heads // parts, (part + 1) * op.heads // parts):
            _attend_head(op, job, head, scratch)
