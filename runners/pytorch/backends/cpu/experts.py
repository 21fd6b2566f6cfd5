"""Kernels for a mixture of experts.

A row and one of its experts make a pair. Pairs are sorted by expert, in mid-step, into a `Batch`
of their own, on which the kernels of linear layers run as on any other.
"""

from typing import NamedTuple

from .native import (
    Buffer,
    Floats,
    Words,
    cell,
    copy,
    exp_negative,
    f32,
    floats,
    helper,
    read,
    sigmoid,
    words,
    write,
)
from .records import BLOCK_ROWS, Batch, BatchAddress, RowBlock, token_at

_TAKEN = f32(-3e38)


class Route(NamedTuple):
    """Which experts each row goes to, and with which weights."""

    batch: BatchAddress
    pairs: BatchAddress
    experts: int
    top_k: int
    # Each of these is [rows, top_k].
    choices: Words
    weights: Floats
    places: Words  # among the sorted pairs


class Choose(NamedTuple):
    route: Route
    scores: Buffer
    renormalize: bool
    expert_scales: Floats


def choose(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is a row: find its best experts, and their weights. Scratch: its scores."""
    op = read(Choose, operands, 0)
    count, top_k, left = op.route.experts, op.route.top_k, floats(scratch)
    for row in range(first, last):
        choices = words(op.route.choices + 8 * row * top_k)
        weights = floats(op.route.weights + 4 * row * top_k)
        scores, total = floats(cell(op.scores, row, 0)), f32(0)
        copy(cell(op.scores, row, 0), scratch, count)
        for slot in range(top_k):
            best = 0
            for expert in range(1, count):
                if left[expert] > left[best]:
                    best = expert
            choices[slot], left[best] = best, _TAKEN
            weights[slot] = exp_negative(scores[best] - scores[choices[0]])
            total += weights[slot]
        if not op.renormalize:
            total = f32(0)
            for expert in range(count):
                total += exp_negative(scores[expert] - scores[choices[0]])
        for slot in range(top_k):
            weights[slot] /= total
            if op.expert_scales:
                weights[slot] *= floats(op.expert_scales)[choices[slot]]


@helper
def _adapter_at(op: Route, pair: int) -> int:
    return token_at(op.batch, words(read(Batch, op.pairs, 0).sources)[pair]).updates


def sort_pairs(operands: int, _first: int, _last: int, scratch: int) -> None:
    """One item: fill the batch of pairs. Scratch: a word for each expert."""
    op = read(Route, operands, 0)
    pairs, ends = read(Batch, op.pairs, 0), words(scratch)
    num_pairs, choices = read(Batch, op.batch, 0).num_rows * op.top_k, words(op.choices)
    for expert in range(op.experts):
        ends[expert] = 0
    for pair in range(num_pairs):
        ends[choices[pair]] += 1
    start = 0
    for expert in range(op.experts):
        ends[expert], start = start, start + ends[expert]
    for pair in range(num_pairs):
        place = ends[choices[pair]]
        ends[choices[pair]] = place + 1
        words(op.places)[pair], words(pairs.sources)[place] = place, pair // op.top_k

    num_blocks = num_adapter_blocks = start = 0
    for expert in range(op.experts):
        end = ends[expert]
        for row in range(start, end, BLOCK_ROWS):
            write(pairs.blocks, num_blocks, RowBlock(row, min(BLOCK_ROWS, end - row), 0, expert))
            num_blocks += 1
        while start < end:
            updates, rows = _adapter_at(op, start), 1
            while rows < min(BLOCK_ROWS, end - start) and _adapter_at(op, start + rows) == updates:
                rows += 1
            if updates:
                write(
                    pairs.adapter_blocks, num_adapter_blocks, RowBlock(start, rows, updates, expert)
                )
                num_adapter_blocks += 1
            start += rows
    write(op.pairs, 0, (num_pairs, num_blocks, num_adapter_blocks))  # a batch's first fields


class Clamped(NamedTuple):
    gate: Buffer
    up: Buffer
    width: int
    alpha: float
    limit: float
    y: Buffer


def clamped_swiglu(operands: int, first: int, last: int, _scratch: int) -> None:
    op = read(Clamped, operands, 0)
    alpha, limit = f32(op.alpha), f32(op.limit)
    for row in range(first, last):
        gates, ups = floats(cell(op.gate, row, 0)), floats(cell(op.up, row, 0))
        for i in range(op.width):
            gate, up = min(gates[i], limit), max(-limit, min(ups[i], limit))
            floats(cell(op.y, row, 0))[i] = gate * sigmoid(alpha * gate) * (up + f32(1))


class Mix(NamedTuple):
    route: Route
    x: Buffer  # a row for each pair
    width: int
    y: Buffer


def mix(operands: int, first: int, last: int, _scratch: int) -> None:
    """An item is a row: add up its experts' results, best first whatever the batch."""
    op = read(Mix, operands, 0)
    for row in range(first, last):
        y = floats(cell(op.y, row, 0))
        for i in range(op.width):
            y[i] = 0
        for pair in range(row * op.route.top_k, (row + 1) * op.route.top_k):
            x = floats(cell(op.x, words(op.route.places)[pair], 0))
            weight = floats(op.route.weights)[pair]
            for i in range(op.width):
                y[i] += weight * x[i]
