"""The operations that carry a float32 state from token to token, updated where it is kept.

At position 0 a slot may hold anything, so it is not read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Runs(NamedTuple):
    """A step's spans, as recurrent layers need them. All are int32."""

    positions: Tensor  # [rows]
    offsets: Tensor  # [rows]: how many tokens of its span come before the row
    slots: Tensor  # [rows]: of the state
    spans: Tensor  # [spans, 2]: first row and count; a row of padding has a count of 0


@triton.jit
def _input_before(
    x, x_stride, state, row, offset, position, back, column, wanted,
    WIDTH: tl.constexpr, PAST: tl.constexpr,
):  # fmt: skip
    """The input `back` tokens before a row: from this step, from the state, or 0."""
    wanted &= column < WIDTH
    fresh = tl.load(x + (row - back) * x_stride + column, wanted & (back <= offset), 0.0)
    is_kept = wanted & (back > offset) & (back <= position)
    kept = tl.load(state + (PAST + offset - back) * WIDTH + column, is_kept, 0.0)
    return fresh.to(tl.float32) + kept


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    x, x_stride, weight, bias, states, slot_stride, positions, offsets, slots, out, rows,
    WIDTH: tl.constexpr, PAST: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    position, offset = (
        tl.load(positions + row, row < rows, 0),
        tl.load(offsets + row, row < rows, 0),
    )
    state = states + tl.load(slots + row, row < rows, 0).to(tl.int64) * slot_stride
    inside = (row < rows) & (column < WIDTH)
    total = tl.full([BLOCK_ROWS, BLOCK], 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0.0)
    for back in tl.static_range(PAST + 1):
        taps = tl.load(weight + column * (PAST + 1) + PAST - back, column < WIDTH, 0.0)
        total += taps * _input_before(
            x, x_stride, state, row, offset, position, back, column, inside, WIDTH, PAST
        )
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)


@triton.jit
def _keep_inputs(
    x, x_stride, states, slot_stride, positions, slots, spans,
    WIDTH: tl.constexpr, PAST: tl.constexpr, BLOCK_PAST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    count = tl.load(spans + 2 * tl.program_id(0) + 1)
    if count > 0:
        last = tl.load(spans + 2 * tl.program_id(0)).to(tl.int64) + count - 1
        state = states + tl.load(slots + last).to(tl.int64) * slot_stride
        line = tl.arange(0, BLOCK_PAST)[:, None]
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (line < PAST) & (column < WIDTH)
        inputs = _input_before(
            x, x_stride, state, last, count - 1, tl.load(positions + last), PAST - 1 - line,
            column, inside, WIDTH, PAST,
        )  # fmt: skip
        tl.debug_barrier()  # the state shifts, so one thread overwrites what another reads
        tl.store(state + line * WIDTH + column, inputs, inside)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, runs: Runs) -> Tensor:
    """weight: float32 [width, 1, taps]. states: [slots, taps - 1, width]."""
    (rows, width), past = x.shape, weight.shape[2] - 1
    out = x.new_empty(x.shape)
    blocks = triton.cdiv(width, 256)
    _convolve[triton.cdiv(rows, 4), blocks](
        x, x.stride(0), weight, bias, states, states.stride(0),
        runs.positions, runs.offsets, runs.slots, out, rows, width, past, 4, 256,
    )  # fmt: skip
    if past:  # a launch of its own, after all rows have read the old state
        _keep_inputs[len(runs.spans), blocks](
            x, x.stride(0), states, states.stride(0), runs.positions, runs.slots, runs.spans,
            width, past, triton.next_power_of_2(past), 256,
        )  # fmt: skip
    return out


@triton.jit
def _delta_rule(
    v, v_stride, q, q_stride, k, k_stride, a, a_stride, b, b_stride, a_log, dt_bias,
    states, slot_stride, positions, slots, spans, out,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state stay in registers while a span's tokens pass."""
    span, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(spans + 2 * span).to(tl.int64), tl.load(spans + 2 * span + 1)
    if count > 0:
        key, value = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
        kept = states + tl.load(slots + first).to(tl.int64) * slot_stride
        kept += (head * KEY + key[:, None]) * VALUE + value[None, :]
        inside = (key < KEY)[:, None] & (value < VALUE)[None, :]
        keys_kept = tl.minimum(tl.load(positions + first), 1) * KEY
        state = tl.load(kept, inside & (key < keys_kept)[:, None], 0.0)
        rate, shift = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
        key_at, value_at = head // GROUP * KEY + key, head * VALUE + value
        for token in range(count):
            row = first + token
            qs = tl.load(q + row * q_stride + key_at, key < KEY, 0.0).to(tl.float32)
            ks = tl.load(k + row * k_stride + key_at, key < KEY, 0.0).to(tl.float32)
            vs = tl.load(v + row * v_stride + value_at, value < VALUE, 0.0).to(tl.float32)
            qs *= tl.rsqrt(tl.sum(qs * qs, 0) + 1e-6) * SCALE
            ks *= tl.rsqrt(tl.sum(ks * ks, 0) + 1e-6)
            step = tl.load(a + row * a_stride + head).to(tl.float32) + shift
            softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
            beta = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
            state *= tl.exp(-rate * softplus)
            state += ks[:, None] * (beta * (vs - tl.sum(ks[:, None] * state, 0)))[None, :]
            result = tl.sum(qs[:, None] * state, 0).to(out.dtype.element_ty)
            tl.store(out + row * HEADS * VALUE + value_at, result, value < VALUE)
        tl.store(kept, state, inside)


def delta_rule(
    inputs: list[Tensor], a_log: Tensor, dt_bias: Tensor, states: Tensor, runs: Runs
) -> Tensor:
    """`inputs` are those of `ops.DeltaRule`. states: [slots, heads, key_dim, value_dim]."""
    values, queries = inputs[:2]
    heads, key_dim, value_dim = states.shape[1:]
    out = values.new_zeros(values.shape)  # rows of padding are not written
    _delta_rule[len(runs.spans), heads, triton.cdiv(value_dim, 32)](
        *(each for x in inputs for each in (x, x.stride(0))), a_log, dt_bias,
        states, states.stride(0), runs.positions, runs.slots, runs.spans, out,
        heads, heads * key_dim // queries.shape[1], key_dim, value_dim, key_dim**-0.5,
        triton.next_power_of_2(key_dim), 32,
    )  # fmt: skip
    return out
