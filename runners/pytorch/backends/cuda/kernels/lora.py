"""LoRA for a batch of mixed adapters, in two launches for all linear layers that share an input.

A LoRA of any rank is a sum of LoRAs of rank SLOT_RANK, so an adapter is a list of equal slots.
Which rows use which slots is data, and a launch is the same for every mix.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

SLOT_RANK = 16  # the least side that tl.dot takes
MAX_ADAPTER_SLOTS = 16  # of one adapter
TILE_ROWS = 16
_SPLITS = 8  # of the inputs; their sums stay apart, since atomics would add in any order


class Tiles(NamedTuple):
    """A step's rows that have an adapter in slots, in tiles of one adapter. All are int32."""

    rows: Tensor  # [tiles, TILE_ROWS], filled up with -1
    slots: Tensor  # [tiles, MAX_ADAPTER_SLOTS]
    counts: Tensor  # [tiles]: of slots; 0 for a tile of padding


class Stack(NamedTuple):
    """All slots of some linear layers, whose outputs lie side by side."""

    a: Tensor  # [slots, layers, SLOT_RANK, in]
    b: Tensor  # [slots, out of all layers, SLOT_RANK]
    used: Tensor  # int32 [slots, layers]: 0 where a slot has nothing for a layer
    bounds: Tensor  # int32 [layers + 1]: where each layer's outputs start, in `unit`s
    unit: int  # tells the compiler how the outputs are aligned
    widest: int  # the most outputs of one layer


@triton.jit
def _shrink(
    x, x_stride, a, a_stride, used, used_stride, tile_rows, tile_slots, tile_counts, low,
    LAYERS: tl.constexpr, INPUTS: tl.constexpr, SHARE: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, RANK: tl.constexpr, SLOTS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """low[tile, layer, index of the slot, split] = x @ a.T, over one share of the inputs."""
    tile, layer, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    line, rank = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)
    row = tl.load(tile_rows + tile * ROWS + line).to(tl.int64)
    count = tl.load(tile_counts + tile)
    for index in range(count):
        slot = tl.load(tile_slots + tile * SLOTS + index).to(tl.int64)
        if tl.load(used + slot * used_stride + layer) != 0:
            a_rows = a + slot * a_stride + (layer * RANK + rank[:, None]) * INPUTS
            total = tl.full([ROWS, RANK], 0, tl.float32)
            for start in range(0, SHARE, BLOCK):
                column = split * SHARE + start + tl.arange(0, BLOCK)[None, :]
                inputs = tl.load(x + row * x_stride + column, (row >= 0) & (column < INPUTS), 0.0)
                weights = tl.load(a_rows + column, column < INPUTS, 0.0)
                total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
            at = ((tile * LAYERS + layer) * SLOTS + index) * SPLITS + split
            tl.store(low + (at * ROWS + line) * RANK + rank[None, :], total)


@triton.jit
def _expand(
    low, b, b_stride, used, used_stride, bounds, tile_rows, tile_slots, tile_counts, y, y_stride,
    LAYERS: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, RANK: tl.constexpr, SLOTS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """y += low @ b.T, for one block of one layer's outputs. No other program writes there."""
    tile, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = tl.load(bounds + layer) * UNIT + tl.program_id(2) * BLOCK
    end = tl.load(bounds + layer + 1) * UNIT
    count = tl.load(tile_counts + tile)
    if (count > 0) & (start < end):
        line, rank = tl.arange(0, ROWS)[:, None], tl.arange(0, RANK)[None, :]
        column = start + tl.arange(0, BLOCK)
        total = tl.full([ROWS, BLOCK], 0, tl.float32)
        for index in range(count):
            slot = tl.load(tile_slots + tile * SLOTS + index).to(tl.int64)
            if tl.load(used + slot * used_stride + layer) != 0:
                at = ((tile * LAYERS + layer) * SLOTS + index) * SPLITS
                shrunk = tl.full([ROWS, RANK], 0, tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(low + ((at + split) * ROWS + line) * RANK + rank)
                b_at = slot * b_stride + column[:, None] * RANK + rank
                weights = tl.trans(tl.load(b + b_at, column[:, None] < end, 0.0))
                total = tl.dot(shrunk.to(weights.dtype), weights, total, input_precision="ieee")
        row = tl.load(tile_rows + tile * ROWS + line).to(tl.int64)
        target, inside = y + row * y_stride + column[None, :], (row >= 0) & (column[None, :] < end)
        total += tl.load(target, inside, 0.0).to(tl.float32)
        tl.store(target, total.to(y.dtype.element_ty), inside)


def add_lora(x: Tensor, y: Tensor, stack: Stack, tiles: Tiles) -> None:
    """Add each row's own LoRA of `x` to `y`, in place."""
    count, layers, inputs = len(tiles.rows), stack.a.shape[1], x.shape[1]
    block = 256 // x.itemsize
    share = triton.cdiv(inputs, _SPLITS * block) * block
    splits = triton.cdiv(inputs, share)
    sizes = TILE_ROWS, SLOT_RANK, MAX_ADAPTER_SLOTS, splits
    shape = count, layers, MAX_ADAPTER_SLOTS, splits, TILE_ROWS, SLOT_RANK
    low = x.new_empty(shape, dtype=torch.float32)
    _shrink[count, layers, splits](
        x, x.stride(0), stack.a, stack.a.stride(0), stack.used, stack.used.stride(0), *tiles, low,
        layers, inputs, share, block, *sizes,
    )  # fmt: skip
    _expand[count, layers, triton.cdiv(stack.widest, 256)](
        low, stack.b, stack.b.stride(0), stack.used, stack.used.stride(0), stack.bounds, *tiles,
        y, y.stride(0), layers, stack.unit, 256, *sizes,
    )  # fmt: skip
