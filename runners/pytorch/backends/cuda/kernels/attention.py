"""Storing keys and values in pages, and attending to them where they are.

A pool is one layer's view of the pages: [pages, 2, PAGE_TOKENS, kv_heads, head_dim], keys first.
What was never written may be NaN, so no load goes outside the tokens that a tile sees.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....model import PAGE_TOKENS

TILE_TOKENS = 128
_BUSY_PROGRAMS = 512  # about what keeps a large GPU's memory busy
_MAX_SPLITS = 32


class PageTables(NamedTuple):
    """Where a step's rows live in one kind of pages. All are int32."""

    positions: Tensor  # [rows]
    horizons: Tensor  # [rows], equal in a tile: a row also sees the later tokens before this
    tables: Tensor  # [rows]: where the row's list starts in `pages`; -1 for a row of padding
    pages: Tensor  # the lists of all sequences, end to end
    # A tile is (first row, count): consecutive tokens of one sequence. Each row is in one.
    decode_tiles: Tensor  # [tiles, 2], of one token each, or of none for a row of padding
    prefill_tiles: Tensor  # [tiles, 2], of up to TILE_TOKENS


@triton.jit(do_not_specialize=["rows"])
def _store(
    keys, keys_stride, values, values_stride, pool, page_stride, positions, tables, pages, rows,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    table = tl.load(tables + row, row < rows, -1)
    position = tl.load(positions + row, table >= 0, 0)
    page = tl.load(pages + table + position // PAGE, table >= 0, 0).to(tl.int64)
    inside = (table >= 0) & (column < WIDTH)
    target = pool + page * page_stride + position % PAGE * WIDTH + column
    tl.store(target, tl.load(keys + row * keys_stride + column, inside), inside)
    tl.store(target + PAGE * WIDTH, tl.load(values + row * values_stride + column, inside), inside)


def store(keys: Tensor, values: Tensor, pool: Tensor, paging: PageTables) -> None:
    rows, width = keys.shape
    block = min(triton.next_power_of_2(width), 1024)
    block_rows = 1024 // block
    _store[triton.cdiv(rows, block_rows), triton.cdiv(width, block)](
        keys, keys.stride(0), values, values.stride(0), pool, pool.stride(0),
        paging.positions, paging.tables, paging.pages, rows, width, PAGE_TOKENS, block_rows, block,
    )  # fmt: skip


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries, queries_stride, pool, page_stride, positions, horizons, tables, pages, tiles, sinks,
    out, log_sums, splits, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A block of one tile's queries against one split of its keys, with a running softmax.

    The GROUP heads that share keys count as more queries, so each key is read once for all.
    With `log_sums`, the result is that of the split alone, for `_merge`.
    """
    tile, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    block, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    first_row, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    first_token = block * BLOCK_Q // GROUP
    if first_token < count:
        start, table = tl.load(positions + first_row), tl.load(tables + first_row)
        query = block * BLOCK_Q + tl.arange(0, BLOCK_Q)
        token, head = query // GROUP, kv_head * GROUP + query % GROUP
        column = tl.arange(0, BLOCK_D)[None, :]
        inside = (token < count)[:, None] & (column < SIZE)
        q_at = (first_row + token) * queries_stride + head * SIZE
        q = tl.load(queries + q_at[:, None] + column, inside, 0.0)

        low = start * 0
        if WINDOW is not None:
            low = tl.maximum(start + first_token - WINDOW + 1, 0)
        high = start + tl.minimum(count, (block * BLOCK_Q + BLOCK_Q - 1) // GROUP + 1)
        horizon = tl.load(horizons + first_row)
        high = tl.maximum(high, horizon)
        share = ((high - low - 1) // (splits * BLOCK_K) + 1) * BLOCK_K
        low += split * share
        high = tl.minimum(high, low + share)

        best = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite, as -inf less -inf would be NaN
        total = tl.full([BLOCK_Q], 0, tl.float32)
        if sinks is not None:
            best = tl.where(split == 0, tl.load(sinks + head), best)
            total = tl.where(split == 0, 1.0, total)
        mixed = tl.full([BLOCK_Q, BLOCK_D], 0, tl.float32)
        for first_key in range(low, high, BLOCK_K):
            key = first_key + tl.arange(0, BLOCK_K)
            page = tl.load(pages + table + key // PAGE, key < high, 0).to(tl.int64)
            k_at = page * page_stride + (key % PAGE * KV_HEADS + kv_head) * SIZE
            written = (key < high)[:, None] & (column < SIZE)
            k = tl.load(pool + k_at[:, None] + column, written, 0.0)
            v = tl.load(pool + PAGE * KV_HEADS * SIZE + k_at[:, None] + column, written, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP is not None:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
            back = (start + token)[:, None] - key[None, :]
            seen = ((back >= 0) | (key < horizon)[None, :]) & (key < high)[None, :]
            if WINDOW is not None:
                seen &= back < WINDOW
            scores = tl.where(seen, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            best = new_best

        total = tl.maximum(total, 1e-30)  # a split may have no keys
        if log_sums is not None:
            out_at = (tile * KV_HEADS * GROUP + head) * splits + split
            tl.store(log_sums + out_at, best + tl.log(total), token < count)
        else:
            out_at = (first_row + token) * KV_HEADS * GROUP + head
        result = (mixed / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + out_at[:, None] * SIZE + column, result, inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, log_sums, tiles, out, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Weigh each split's result by its share of the softmax. A row of padding gets zeros."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    split, column = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    at, exists = (tile * HEADS + head) * splits + split, split < splits * count
    logs = tl.load(log_sums + at, exists, -1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = exists[:, None] & (column < SIZE)[None, :]
    results = tl.load(parts + at[:, None] * SIZE + column[None, :], inside, 0.0)
    result = (tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * SIZE + column, result, column < SIZE)


def decode_splits(programs: int, device: torch.device) -> int:
    """Few sequences cannot fill a GPU, so the keys of each are shared out among more programs."""
    busy = _BUSY_PROGRAMS if device.type == "cuda" else 1  # the interpreter runs one at a time
    return min(max(busy // programs, 2), _MAX_SPLITS)


def attend(
    queries: Tensor,
    pool: Tensor,
    paging: PageTables,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention for all rows. `sinks` is float32 [heads]."""
    kv_heads, size = pool.shape[3:]
    heads = queries.shape[1] // size
    group = heads // kv_heads
    out = queries.new_empty(queries.shape)
    # tl.dot takes no side under 16. Wide heads get small blocks, to fit 99 kB of shared memory.
    block_d = max(16, triton.next_power_of_2(size))
    block = min(64, max(16, 16384 // (block_d * pool.itemsize)))

    def launch(
        tiles: Tensor, tokens: int, block_q: int, splits: int, to: Tensor, log_sums: Tensor | None
    ) -> None:
        _attend[len(tiles), kv_heads, triton.cdiv(tokens * group, block_q) * splits](
            queries, queries.stride(0), pool, pool.stride(0),
            paging.positions, paging.horizons, paging.tables, paging.pages, tiles, sinks,
            to, log_sums, splits, float(scale), kv_heads, group, size, PAGE_TOKENS, window, softcap,
            block_q, block, block_d,
            num_warps=8 if block_d > 128 else 4, num_stages=1 if block_d > 256 else 2,
        )  # fmt: skip

    if len(paging.prefill_tiles):
        launch(paging.prefill_tiles, TILE_TOKENS, block, 1, out, None)
    if count := len(paging.decode_tiles):
        splits = decode_splits(count * kv_heads, queries.device)
        parts = out.new_empty((count, heads, splits, size), dtype=torch.float32)
        log_sums = parts.new_empty(count, heads, splits)
        launch(paging.decode_tiles, 1, 16, splits, parts, log_sums)
        _merge[count, heads](
            parts, log_sums, paging.decode_tiles, out, splits, heads, size, _MAX_SPLITS, block_d
        )
    return out
