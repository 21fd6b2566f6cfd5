"""Kernels for attention over pages, read in place.

For each layer and KV head, a page holds its keys and then its values, both as panels of floats:
keys are [PAGE_TOKENS / columns, head_dim, columns], values [width / columns, PAGE_TOKENS, columns],
where `width` is head_dim padded to whole panels. So one tile serves scores and values alike.

A softmax spans one chunk of keys at fixed positions, and chunks are folded in order. The result
is thus the same however tokens are grouped, and whether one thread or many took the chunks.
"""

from typing import NamedTuple

import numpy as np

from ...model import PAGE_TOKENS
from .matrix import Matrix, multiply
from .native import (
    Buffer,
    Floats,
    Product,
    bfloat16_bits,
    cell,
    copy,
    corner,
    exp_negative,
    f32,
    floats,
    helper,
    larger,
    read,
    shorts,
    words,
)
from .records import (
    CHUNK_TOKENS,
    QUERY_TOKENS,
    BatchAddress,
    Paging,
    PagingAddress,
    QueryBlock,
    SplitRow,
    token_at,
)

MASKED = f32(-1e30)  # the score of a key that a query may not see
# A head's running state: `width` weighted values, their highest score, and the sum of the weights.
STATE_EXTRA = 16
SCORE_CELLS = CHUNK_TOKENS + 16


class Heads(NamedTuple):
    """The shape of one layer's part of a page."""

    kv_heads: int
    dim: int
    width: int
    columns: int  # of a panel
    size: int  # bytes of a number in a page: 4 or 2
    is_bfloat16: bool

    @property
    def layer_bytes(self) -> int:
        return self.size * self.kv_heads * PAGE_TOKENS * (self.dim + self.width)

    @property
    def state_cells(self) -> int:
        """Of one query head."""
        return self.width + STATE_EXTRA

    def scratch_bytes(self, group: int) -> int:
        return 4 * QUERY_TOKENS * group * (3 * self.state_cells + SCORE_CELLS)


@helper
def _keys(heads: Heads, cache: Buffer, page: int, head: int) -> int:
    return cell(cache, page, 0) + head * heads.size * PAGE_TOKENS * (heads.dim + heads.width)


@helper
def _place(heads: Heads, column: int) -> int:
    """The index of a column within one step of a panel. bfloat16 interleaves the two halves."""
    lanes = heads.columns // 2
    if heads.is_bfloat16:
        return 2 * column if column < lanes else 2 * (column - lanes) + 1
    return column


@helper
def _store_number(heads: Heads, address: int, index: int, value: np.float32) -> None:
    if heads.size == 4:
        floats(address)[index] = value
    elif heads.is_bfloat16:
        shorts(address)[index] = bfloat16_bits(value)
    else:  # scaled so that its exponent is a float16's, then rounded; too large a value is cut
        bits = f32(min(abs(value), f32(65504)) * f32(2.0**-112)).view(np.int32)
        shorts(address)[index] = (bits + 0x1000) >> 13 | (0x8000 if value < 0 else 0)


class Store(NamedTuple):
    batch: BatchAddress
    heads: Heads
    k: Buffer
    v: Buffer
    cache: Buffer  # a row is a page, from this layer on
    slides: bool  # those are window pages


def store(operands: int, first: int, last: int, _scratch: int) -> None:
    """An item is a row: put its keys and values in its page."""
    op = read(Store, operands, 0)
    heads, columns, size = op.heads, op.heads.columns, op.heads.size
    for row in range(first, last):
        token = token_at(op.batch, row)
        slot = token.position % PAGE_TOKENS
        for head in range(heads.kv_heads):
            page = _keys(heads, op.cache, token.window_page if op.slides else token.page, head)
            keys = page + size * (
                slot // columns * heads.dim * columns + _place(heads, slot % columns)
            )
            k = floats(cell(op.k, row, head * heads.dim))
            for i in range(heads.dim):
                _store_number(heads, keys, i * columns, k[i])
            for panel in range(heads.width // columns):
                done = panel * columns
                values = page + size * ((heads.dim + done) * PAGE_TOKENS + slot * columns)
                v = floats(cell(op.v, row, head * heads.dim + done))
                for i in range(columns):
                    _store_number(
                        heads, values, _place(heads, i), v[i] if done + i < heads.dim else f32(0)
                    )


class Attend(NamedTuple):
    paging: PagingAddress
    heads: Heads
    group: int  # query heads for each KV head
    product: Product  # for the type of the pages
    q: Buffer
    scale: float
    cache: Buffer
    window: int  # a token sees this many, itself included
    sinks: Floats  # a score for each query head, if any
    partials: Buffer  # a row holds the states of all heads
    y: Buffer


@helper
def _clear(state: int, width: int) -> None:
    for i in range(width + 2):
        floats(state)[i] = 0
    floats(state)[width] = MASKED


@helper
def _fold(state: int, other: int, width: int) -> None:
    """Add another chunk's state to a running one."""
    total, part = floats(state), floats(other)
    top = max(total[width], part[width])
    kept, taken = exp_negative(total[width] - top), exp_negative(part[width] - top)
    for i in range(width):
        total[i] = total[i] * kept + part[i] * taken
    total[width], total[width + 1] = top, total[width + 1] * kept + part[width + 1] * taken


@helper
def _finish(op: Attend, state: int, row: int, head: int) -> None:
    heads = op.heads
    best, total = floats(state)[heads.width], floats(state)[heads.width + 1]
    scale = f32(1) / total
    if op.sinks:
        sink = floats(op.sinks)[head]
        kept = exp_negative(best - max(best, sink))
        scale = kept / (total * kept + exp_negative(sink - max(best, sink)))
    target = cell(op.y, row, head * heads.dim)
    for i in range(heads.dim):
        floats(target)[i] = floats(state)[i] * scale


@helper
def _softmax(row: int, start: int, end: int, size: int, totals: int) -> None:
    """Turn the scores from `start` to `end` into weights, and all others below `size` into 0."""
    scores, top, total = floats(row), MASKED, f32(0)
    stop = 0
    if start < end:
        stop = (end + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS  # no slow tail in the loops
        for i in range(start):
            scores[i] = MASKED
        for i in range(end, stop):
            scores[i] = MASKED
        for i in range(stop):
            top = larger(top, scores[i])
        for i in range(stop):
            weight = exp_negative(scores[i] - top)
            scores[i] = weight
            total += weight
    for i in range(stop, size):
        scores[i] = 0
    floats(totals)[0], floats(totals)[1] = top, total


def attend(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is one KV head for one entry of the table of queries.

    Items go head by head, so the blocks of a long prompt find its pages in the CPU's cache.
    """
    op = read(Attend, operands, 0)
    paging, heads = read(Paging, op.paging, 0), op.heads
    group, dim, width, columns = op.group, heads.dim, heads.width, heads.columns
    most, state_cells, scale = QUERY_TOKENS * group, width + STATE_EXTRA, f32(op.scale)
    key_bytes, step_bytes = heads.size * PAGE_TOKENS * dim, heads.size * columns
    q = Buffer(scratch, 4 * state_cells)  # each of these has a row per token and query head
    states, chunk_states = corner(q, most, 0), corner(q, 2 * most, 0)
    scores = Buffer(cell(q, 3 * most, 0), 4 * SCORE_CELLS)

    for item in range(first, last):
        head = item // paging.num_queries
        block = read(QueryBlock, paging.queries, item % paging.num_queries)
        pages, count = words(paging.pages + 8 * block.page_list), block.rows * group
        for r in range(count):
            source = floats(cell(op.q, block.row + r // group, (head * group + r % group) * dim))
            for i in range(dim):
                floats(cell(q, r, 0))[i] = source[i] * scale
            _clear(cell(states, r, 0), width)

        oldest = max(0, block.position + 1 - op.window)
        num_keys = max(block.position + block.rows, block.horizon)
        for chunk in range(max(block.first_chunk, oldest // CHUNK_TOKENS), block.end_chunk):
            base = chunk * CHUNK_TOKENS
            size = min(CHUNK_TOKENS, num_keys - base)
            first_page = max(base, oldest) // PAGE_TOKENS
            end_page = (base + size + PAGE_TOKENS - 1) // PAGE_TOKENS
            for index in range(first_page, end_page):
                keys = _keys(heads, op.cache, pages[index], head)
                filled = min(PAGE_TOKENS, base + size - index * PAGE_TOKENS)
                w = Matrix(op.product, keys, dim * step_bytes, (filled - 1) // columns + 1, dim)
                into = corner(scores, 0, index * PAGE_TOKENS - base)
                coming = _keys(heads, op.cache, pages[first_page], head) + key_bytes
                if index + 1 < end_page:
                    coming = _keys(heads, op.cache, pages[index + 1], head)
                multiply(q, count, w, into, 0, coming - keys)
            for r in range(count):
                end = block.position + r // group + 1 - base
                start, totals = max(0, end - op.window), cell(chunk_states, r, width)
                end = min(max(end, block.horizon - base), size)
                _softmax(cell(scores, r, 0), start, end, size, totals)
            for index in range(first_page, end_page):
                values = _keys(heads, op.cache, pages[index], head) + key_bytes
                column = index * PAGE_TOKENS - base
                depth = min(PAGE_TOKENS, size - column)  # past it, a page may hold any bits
                w = Matrix(op.product, values, PAGE_TOKENS * step_bytes, width // columns, depth)
                coming = values
                if (index + 1) * PAGE_TOKENS < num_keys:
                    coming = _keys(heads, op.cache, pages[index + 1], head)
                    coming += key_bytes if index + 1 < end_page else 0
                weights = corner(scores, 0, column)
                multiply(weights, count, w, chunk_states, index - first_page, coming - values)
            for r in range(count):
                _fold(cell(states, r, 0), cell(chunk_states, r, 0), width)

        for r in range(count):
            token, query_head = r // group, head * group + r % group
            if block.partial_row < 0:
                _finish(op, cell(states, r, 0), block.row + token, query_head)
            else:
                row = block.partial_row + token * block.partial_step
                kept = cell(op.partials, row, query_head * state_cells)
                copy(cell(states, r, 0), kept, width + 2)


def merge(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is a row whose chunks were attended to one by one."""
    op = read(Attend, operands, 0)
    heads = op.heads
    for item in range(first, last):
        split = read(SplitRow, read(Paging, op.paging, 0).splits, item)
        for head in range(heads.kv_heads * op.group):
            partials = corner(op.partials, split.partial_row, head * (heads.width + STATE_EXTRA))
            _clear(scratch, heads.width)
            for chunk in range(split.chunks):
                _fold(scratch, cell(partials, chunk, 0), heads.width)
            _finish(op, scratch, split.row, head)
