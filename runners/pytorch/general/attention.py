"""Attention over KV pages for a flat batch, plugged into transformers' attention interface.

Who may see whom is the architecture's own rule: transformers hands over the function that it would
build a mask from, and it is applied to each sequence's true positions. So sliding windows and
chunks hold at any length. Everything is planned from Python integers, and nothing is read back
from the device.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..model import PAGE_TOKENS, Span

IMPLEMENTATION = "tokenline"
# These two bound the memory of one attention call.
_PIECE_TOKENS = 128
_GROUP_PAGES = 1024
# Arguments by which an architecture asks for more than this attention does.
_UNSUPPORTED = ("position_bias", "alibi", "indices", "block_indices")


@dataclass(frozen=True, eq=False)
class Visibility:
    """Travels through the model in place of a mask."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key
    reach: int | None  # a query sees no more than this many keys, its own the last


class _Piece(NamedTuple):
    """Consecutive queries of one sequence, and the pages that they read."""

    size: int
    row: int  # of the first query, in the flat batch
    start: int  # its position
    first_key: int  # the position at which `pages` begin
    pages: Sequence[int]


class _Group(NamedTuple):
    """Pieces of one size and a like number of pages, which one call serves."""

    rows: Tensor  # [pieces * size]
    pages: Tensor  # [pieces * width]
    mask: Tensor  # additive, [pieces, 1, 1, size, width * PAGE_TOKENS]


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Integers as a tensor. A blocking copy to a GPU would wait for all the work queued there."""
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=device.type == "cuda")


class Step:
    """One forward pass. `layers` holds keys and values for each attention call, in call order.

    Each is a view [num_pages, PAGE_TOKENS, kv_heads, head_dim] of the pool.
    """

    def __init__(
        self, spans: Sequence[Span], layers: Sequence[tuple[Tensor, Tensor]], device: torch.device
    ) -> None:
        self._spans = spans
        self._layers = iter(layers)
        self._groups: dict[Visibility, list[_Group]] = {}
        places = [
            (position, span.pages[position // PAGE_TOKENS], position % PAGE_TOKENS)
            for span in spans
            for position in range(span.start, span.start + len(span.token_ids))
        ]
        self.positions, self._pages, self._slots = to_device(places, device).T.contiguous()
        self.new_pages = to_device([page for _, page, slot in places if slot == 0], device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, **options: Any
    ) -> Tensor:
        """All tensors are [tokens, heads, head_dim]."""
        keys, values = next(self._layers)
        keys[self._pages, self._slots] = key.to(keys.dtype)
        values[self._pages, self._slots] = value.to(values.dtype)
        if visibility not in self._groups:
            self._groups[visibility] = [
                _make_group(pieces, visibility, keys) for pieces in _plan(self._spans, visibility)
            ]
        output = values.new_empty(*query.shape[:2], value.shape[-1])
        for group in self._groups[visibility]:
            queries = query.index_select(0, group.rows).to(keys.dtype)
            output[group.rows] = _attend_group(queries, keys, values, group, **options)
        return output


def _plan(spans: Sequence[Span], visibility: Visibility) -> Iterator[list[_Piece]]:
    """Group the queries so that padding to a group's widest piece at most doubles the work."""
    pieces = []
    row = 0
    for span in spans:
        end = span.start + len(span.token_ids)
        for start in range(span.start, end, _PIECE_TOKENS):
            size = min(_PIECE_TOKENS, end - start)
            first = max(0, start + 1 - visibility.reach) // PAGE_TOKENS if visibility.reach else 0
            pages = span.pages[first : (start + size - 1) // PAGE_TOKENS + 1]
            pieces.append(_Piece(size, row, start, first * PAGE_TOKENS, pages))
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
    firsts = to_device([(piece.row, piece.start, piece.first_key) for piece in pieces], device)
    row, start, first_key = firsts.T[..., None, None]  # each [pieces, 1, 1]
    offsets = torch.arange(pieces[0].size, device=device)[:, None]
    query_at = start + offsets
    key_at = first_key + torch.arange(width * PAGE_TOKENS, device=device)
    zero = firsts.new_zeros(1)
    visible = visibility.allows(zero, zero, query_at, key_at) & (key_at <= query_at)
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
        scores = (query @ key.mT).float() * (scaling or query.shape[-1] ** -0.5)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores += mask
        if sinks is not None:  # a score per head that takes a share of the softmax, and no value
            sinks = sinks.view(kv_heads, shared, 1).repeat_interleave(size, 1)
            scores = torch.cat([scores, sinks.expand(count, -1, -1, -1)], -1)
        output = scores.softmax(-1)[..., :length].to(value.dtype) @ value
    return output.reshape(count, heads, size, -1).transpose(1, 2).flatten(0, 1)


# Not every architecture passes extra arguments down to its attention, so the step goes around.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Send this thread's attention calls to `attend`, which is called like `Step.attend`."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
    if not isinstance(attention_mask, Visibility):
        raise NotImplementedError("the model makes its own attention mask")
    for name in _UNSUPPORTED:
        if extras.get(name) is not None:
            raise NotImplementedError(f"the model's attention takes {name}")
    output = _attend.get()(
        *(states[0].transpose(0, 1) for states in (query, key, value)),
        attention_mask,
        scaling=scaling,
        softcap=extras.get("softcap"),
        sinks=extras.get("s_aux", extras.get("sinks")),
    )
    return output[None], None


def _visibility(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Visibility:
    if use_vmap:  # such a rule may look at the batch's rows, which are not positions here
        raise NotImplementedError("the model adds a rule of its own to the attention mask")
    return Visibility(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _visibility)
