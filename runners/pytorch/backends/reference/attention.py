"""Attention over KV pages for a flat batch.

Everything is planned from Python integers, and nothing is read back from the device.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model import PAGE_TOKENS

# These two bound the memory of one attention call.
_CHUNK_TOKENS = 128
_GROUP_PAGES = 1024

Pools = tuple[Tensor, Tensor]  # keys and values: [num_pages, PAGE_TOKENS, kv_heads, head_dim]


@dataclass(frozen=True, eq=False)
class Visibility:
    """Which of the keys up to its own, or up to its run's horizon, a query sees."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key
    reach: int | None  # a query sees no more than this many keys, its own the last


class TokenRun(NamedTuple):
    """Consecutive tokens of one sequence. Position p lives in pages[p // PAGE_TOKENS]."""

    start: int
    size: int
    pages: Sequence[int]
    horizon: int = 0  # each also sees the later tokens before this position


class _QueryChunk(NamedTuple):
    """Consecutive queries of one sequence, and the pages that they read."""

    size: int
    row: int  # of the first query, in the flat batch
    start: int  # its position
    first_key: int  # the position at which `pages` begin
    pages: Sequence[int]
    horizon: int


class _Group(NamedTuple):
    """Chunks of one size and a like number of pages, which one call serves."""

    rows: Tensor  # [chunks * size]
    pages: Tensor  # [chunks * width]
    mask: Tensor  # additive, [chunks, 1, 1, size, width * PAGE_TOKENS]


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Copy integers to a device, without waiting for the work that is queued there."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which PyTorch prefers on an H100.

    It builds a plan for each new shape, and our shapes change with every step.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class PagedAttention:
    """Stores one step's keys and values, and attends to them. All layers share its masks.

    Pages are read whole, and a masked NaN would still spoil the sum, so the caller must clear
    `new_pages` first.
    """

    def __init__(self, runs: Sequence[TokenRun], device: torch.device) -> None:
        self._runs = runs
        self._groups: dict[Visibility, list[_Group]] = {}
        places = [
            (position, run.pages[position // PAGE_TOKENS], position % PAGE_TOKENS)
            for run in runs
            for position in range(run.start, run.start + run.size)
        ]
        self.positions, self._pages, self._slots = to_device(places, device).T.contiguous()
        self.new_pages = to_device([page for _, page, slot in places if slot == 0], device)

    def store(self, pools: Pools, key: Tensor, value: Tensor) -> None:
        """Write keys and values to their pages. Both are [tokens, kv_heads, head_dim]."""
        for pool, rows in zip(pools, (key, value), strict=True):
            pool[self._pages, self._slots] = rows.to(pool.dtype)

    def attend(self, pools: Pools, query: Tensor, visibility: Visibility, **options: Any) -> Tensor:
        """Attend to the stored pages. The query and the result are [tokens, heads, head_dim]."""
        keys, values = pools
        if visibility not in self._groups:
            self._groups[visibility] = [
                _make_group(chunks, visibility, keys) for chunks in _plan(self._runs, visibility)
            ]
        output = values.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups[visibility]:
            queries = query.index_select(0, group.rows).to(keys.dtype)
            output[group.rows] = _attend_group(queries, keys, values, group, **options)
        return output


def _plan(runs: Sequence[TokenRun], visibility: Visibility) -> Iterator[list[_QueryChunk]]:
    """Group the queries so that padding to a group's widest chunk at most doubles the work."""
    chunks = []
    row = 0
    for run in runs:
        end = run.start + run.size
        for start in range(run.start, end, _CHUNK_TOKENS):
            size = min(_CHUNK_TOKENS, end - start)
            first = max(0, start + 1 - visibility.reach) // PAGE_TOKENS if visibility.reach else 0
            pages = run.pages[first : (max(start + size, run.horizon) - 1) // PAGE_TOKENS + 1]
            chunks.append(_QueryChunk(size, row, start, first * PAGE_TOKENS, pages, run.horizon))
            row += size

    def bucket(chunk: _QueryChunk) -> tuple[int, int]:
        """The number of queries, and the log2 of the number of pages, rounded up."""
        return chunk.size, (len(chunk.pages) - 1).bit_length()

    for (size, log_width), same in itertools.groupby(sorted(chunks, key=bucket), key=bucket):
        # A long chunk keeps the device busy alone, and its scores take the most memory.
        count = max(1, _GROUP_PAGES // (size * 2**log_width))
        while group := list(itertools.islice(same, count)):
            yield group


def _make_group(chunks: list[_QueryChunk], visibility: Visibility, like: Tensor) -> _Group:
    device = like.device
    width = max(len(chunk.pages) for chunk in chunks)
    # Padding repeats a page of the chunk's own: any other might hold NaN, which no mask hides.
    pages = [chunk.pages[min(i, len(chunk.pages) - 1)] for chunk in chunks for i in range(width)]
    firsts = to_device([(x.row, x.start, x.first_key, x.horizon) for x in chunks], device)
    row, start, first_key, horizon = firsts.T[..., None, None]  # each [chunks, 1, 1]
    offsets = torch.arange(chunks[0].size, device=device)[:, None]
    query_at = start + offsets
    key_at = first_key + torch.arange(width * PAGE_TOKENS, device=device)
    zero = firsts.new_zeros(1)
    is_reached = (key_at <= query_at) | (key_at < horizon)
    # A later key is left to the run's horizon, which hides it except within an image.
    visible = visibility.allows(zero, zero, torch.maximum(query_at, key_at), key_at) & is_reached
    mask = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
    return _Group((row + offsets).flatten(), to_device(pages, device), mask[:, None, None])


def _attend_group(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    group: _Group,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    count, _, _, size, length = group.mask.shape
    heads, kv_heads = query.shape[1], keys.shape[2]
    shared = heads // kv_heads
    key, value = (
        pool.index_select(0, group.pages).view(count, length, kv_heads, -1).transpose(1, 2)
        for pool in (keys, values)
    )
    # Heads that share keys become extra queries of one head, so no key is copied or read twice,
    # and every fused kernel applies: [count, kv_heads, shared * size, head_dim].
    query = query.view(count, size, heads, -1).transpose(1, 2)
    query = query.reshape(count, kv_heads, shared * size, -1)
    mask = group.mask.expand(-1, -1, shared, -1, -1).flatten(2, 3)
    if softcap is None and sinks is None:
        output = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    else:
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        scores = (query @ key.mT).float() * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores += mask
        if sinks is not None:  # a score per head that takes a share of the softmax, and no value
            sinks = sinks.view(kv_heads, shared, 1).repeat_interleave(size, 1)
            scores = torch.cat([scores, sinks.expand(count, -1, -1, -1)], -1)
        output = scores.softmax(-1)[..., :length].to(value.dtype) @ value
    return output.reshape(count, heads, size, -1).transpose(1, 2).flatten(0, 1)
