"""Kernels in which each row stands alone: norms, rope and gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import Function

_BLOCK_NUMBERS = 2048  # what a program handles, unless one part of a row is larger


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, x_stride, y, y_stride, gains, total, out, count, epsilon, offset,
    PARTS: tl.constexpr, SIZE: tl.constexpr, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    part = tl.program_id(0).to(tl.int64) * BLOCK_PARTS + tl.arange(0, BLOCK_PARTS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (part < count) & (column < SIZE)
    row, in_row = part // PARTS, part % PARTS * SIZE + column
    values = tl.load(x + row * x_stride + in_row, inside, 0.0).to(tl.float32)
    if y is not None:
        values += tl.load(y + row * y_stride + in_row, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)  # as if the sum had been stored first
        tl.store(total + part * SIZE + column, rounded, inside)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    if gains is not None:
        values *= tl.load(gains + column, column < SIZE, 0.0) + offset
    tl.store(out + part * SIZE + column, values.to(out.dtype.element_ty), inside)


def add_and_norm(
    x: Tensor, y: Tensor | None, gains: Tensor | None, size: int, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    """x + y, and the RMSNorm of each `size` columns of that, times (offset + gains)."""
    out = x.new_empty(x.shape)
    total = x if y is None else torch.empty_like(out)
    block = triton.next_power_of_2(size)
    count, block_parts = x.numel() // size, max(1, _BLOCK_NUMBERS // block)
    _norm[(triton.cdiv(count, block_parts),)](
        x, x.stride(0), y, 0 if y is None else y.stride(0), gains, total, out, count,
        float(epsilon), float(offset), x.shape[1] // size, size, block_parts, block,
        num_warps=8 if block > _BLOCK_NUMBERS else 4,
    )  # fmt: skip
    return total, out


@triton.jit(do_not_specialize=["count"])
def _rope(
    x, x_stride, cosines, sines, out, count,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row = head // HEADS
    source, target = x + row * x_stride + head % HEADS * SIZE, out + head * SIZE
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < count) & (column < PAIRS)
    cos = tl.load(cosines + row * PAIRS + column, inside, 0.0)
    sin = tl.load(sines + row * PAIRS + column, inside, 0.0)
    first = tl.load(source + column, inside, 0.0).to(tl.float32)
    second = tl.load(source + PAIRS + column, inside, 0.0).to(tl.float32)
    tl.store(target + column, (first * cos - second * sin).to(out.dtype.element_ty), inside)
    tl.store(target + PAIRS + column, (second * cos + first * sin).to(out.dtype.element_ty), inside)
    for start in range(2 * PAIRS, SIZE, BLOCK):
        stays = (head < count) & (start + column < SIZE)
        tl.store(target + start + column, tl.load(source + start + column, stays), stays)


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
    """Turn each head. `cos` and `sin` are float32 [rows, pairs]."""
    out = x.new_empty(x.shape)
    pairs = cos.shape[1]
    block = triton.next_power_of_2(pairs)
    count, block_heads = x.numel() // head_dim, max(1, _BLOCK_NUMBERS // 2 // block)
    _rope[(triton.cdiv(count, block_heads),)](
        x, x.stride(0), cos, sin, out, count,
        x.shape[1] // head_dim, head_dim, pairs, block_heads, block,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate(
    x, x_stride, y, y_stride, out, rows,
    WIDTH: tl.constexpr, FUNCTION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    g = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        g *= tl.sigmoid(g)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        g *= tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    else:
        g = tl.sigmoid(g)
    g *= tl.load(y + row * y_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, g.to(out.dtype.element_ty), inside)


def gate(x: Tensor, y: Tensor, function: Function) -> Tensor:
    """function(x) * y."""
    out = x.new_empty(x.shape)
    rows, width = x.shape
    block = min(triton.next_power_of_2(width), _BLOCK_NUMBERS)
    block_rows = _BLOCK_NUMBERS // block
    _gate[triton.cdiv(rows, block_rows), triton.cdiv(width, block)](
        x, x.stride(0), y, y.stride(0), out, rows, width, function, block_rows, block
    )
    return out
