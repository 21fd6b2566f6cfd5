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
_PIECE_TOKENS = 128
_GROUP_PAGES = 1024

Pools = tuple[Tensor, Tensor]  # keys and values: [num_pages, PAGE_TOKENS, kv_heads, head_dim]


@dataclass(frozen=True, eq=False)
class Visibility:
    """Which of the keys up to its own, or up to its run's horizon, a query sees."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key
    reach: int | None  # a query sees no more than this many keys, its own the last


class Run(NamedTuple):
    """Consecutive tokens of one sequence. Position p lives in pages[p // PAGE_TOKENS]."""

    start: int
    size: int
    pages: Sequence[int]
    horizon: int = 0  # each also sees the later tokens before this position


class _Piece(NamedTuple):
    """Consecutive queries of one sequence, and the pages that they read."""

    size: int
    row: int  # of the first query, in the flat batch
    start: int  # its position
    first_key: int  # the position at which `pages` begin
    pages: Sequence[int]
    horizon: int


class _Group(NamedTuple):
    """Pieces of one size and a like number of pages, which one call serves."""

    rows: Tensor  # [pieces * size]
    pages: Tensor  # [pieces * width]
    mask: Tensor  # additive, [pieces, 1, 1, size, width * PAGE_TOKENS]


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Integers as a tensor. A blocking copy to a GPU would wait for all the work queued there."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """PyTorch prefers it on an H100. It plans each new shape, and ours change with every step."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class PagedAttention:
    """One step's tokens in one pool of pages. All layers share its plans and masks.

    Pages are read whole, and a masked NaN would still spoil the sum, so the caller must clear
    `new_pages` first.
    """

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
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
        """Both are [tokens, kv_heads, head_dim]."""
        for pool, rows in zip(pools, (key, value), strict=True):
            pool[self._pages, self._slots] = rows.to(pool.dtype)

    def attend(self, pools: Pools, query: Tensor, visibility: Visibility, **options: Any) -> Tensor:
        """The query and the result are [tokens, heads, head_dim]."""
        keys, values = pools
        if visibility not in self._groups:
            self._groups[visibility] = [
                _make_group(pieces, visibility, keys) for pieces in _plan(self._runs, visibility)
            ]
        output = values.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups[visibility]:
            queries = query.index_select(0, group.rows).to(keys.dtype)
            output[group.rows] = _attend_group(queries, keys, values, group, **options)
        return output


def _plan(runs: Sequence[Run], visibility: Visibility) -> Iterator[list[_Piece]]:
    """Group the queries so that padding to a group's widest piece at most doubles the work."""
    pieces = []
    row = 0
    for run in runs:
        end = run.start + run.size
        for start in range(run.start, end, _PIECE_TOKENS):
            size = min(_PIECE_TOKENS, end - start)
            first = max(0, start + 1 - visibility.reach) // PAGE_TOKENS if visibility.reach else 0
            pages = run.pages[first : (max(start + size, run.horizon) - 1) // PAGE_TOKENS + 1]
            pieces.append(_Piece(size, row, start, first * PAGE_TOKENS, pages, run.horizon))
            row += size

    def kind(piece: _Piece) -> tuple[int, int]:
        return piece.size, (len(piece.pages) - 1).bit_length()

    for (size, log_width), same in itertools.groupby(sorted(pieces, key=kind), key=kind):
        # A long piece keeps the device busy alone, and its scores take the most memory.
        count = max(1, _GROUP_PAGES // size >> log_width)
        while group := list(itertools.islice(same, count)):
            yield group


def _make_group(pieces: list[_Piece], visibility: Visibility, like: Tensor) -> _Group:
    device = like.device
    width = max(len(piece.pages) for piece in pieces)
    # Padding repeats a page of the piece's own: any other might hold NaN, which no mask hides.
    pages = [piece.pages[min(i, len(piece.pages) - 1)] for piece in pieces for i in range(width)]
    firsts = to_device([(x.row, x.start, x.first_key, x.horizon) for x in pieces], device)
    row, start, first_key, horizon = firsts.T[..., None, None]  # each [pieces, 1, 1]
    offsets = torch.arange(pieces[0].size, device=device)[:, None]
    query_at = start + offsets
    key_at = first_key + torch.arange(width * PAGE_TOKENS, device=device)
    zero = firsts.new_zeros(1)
    is_reached = (key_at <= query_at) | (key_at < horizon)
    visible = visibility.allows(zero, zero, query_at, key_at) & is_reached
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
        scores = (query @ key.mT).float() * (
            query.shape[-1] ** -0.5 if scaling is None else scaling
        )
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores += mask
        if sinks is not None:  # a score per head that takes a share of the softmax, and no value
            sinks = sinks.view(kv_heads, shared, 1).repeat_interleave(size, 1)
            scores = torch.cat([scores, sinks.expand(count, -1, -1, -1)], -1)
        output = scores.softmax(-1)[..., :length].to(value.dtype) @ value
    return output.reshape(count, heads, size, -1).transpose(1, 2).flatten(0, 1)
