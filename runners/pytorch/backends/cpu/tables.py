"""Check a step's spans, and turn them into the tables that kernels read.

Rows that want logits come first, so the last layer can stop after them. Within either part, rows
are grouped by adapter and then by prefix. Every id, position, page and state is checked here, as
no kernel checks any.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, NewType

import numpy as np
import torch
from numpy.typing import NDArray

from ...model import PAGE_TOKENS, CacheSpec, Span
from ...prompt_images import PromptImages, stretches
from .native import Count, Words, address_of, helper, read

BLOCK_ROWS = 96  # the most rows that meet a panel of weights at once; they stay in the L2 cache
QUERY_TOKENS = 16  # the most tokens that attend to a page at once
CHUNK_PAGES = 8  # of keys under one softmax; chunks are then merged
CHUNK_TOKENS = CHUNK_PAGES * PAGE_TOKENS
PARTIAL_ROWS = 1024  # room for the results of chunks that were shared among threads

BatchAddress = NewType("BatchAddress", int)
PagingAddress = NewType("PagingAddress", int)


class Token(NamedTuple):
    """What a row stands for."""

    id: int
    position: int
    page: int
    window_page: int
    updates: int  # the address of its adapter's table; 0 for none
    is_long: bool
    placement: int  # the address of its `Placement`; 0 in a sequence with no images


class Placement(NamedTuple):
    """What the images of a sequence change for one of its tokens."""

    time: int  # these three are its positions for multimodal rope
    row: int
    column: int
    features: int  # their address, for an image's token; 0 for text


class Queries(NamedTuple):
    """Neighbouring rows that read the same pages, and the chunks of keys that they attend to.

    They are tokens of one sequence, or of several that all lie past the chunks that they share.
    """

    row: int
    rows: int
    position: int
    page_list: int  # where the pages start in `Paging.pages`
    first_chunk: int
    end_chunk: int
    horizon: int = 0  # the rows also see the later tokens before this position
    partial_row: int = -1  # where the first row's result goes, if other chunks remain
    partial_step: int = 0  # from there to the next row's


class Split(NamedTuple):
    """A row whose chunks were attended to one by one."""

    row: int
    partial_row: int
    chunks: int


class Paging(NamedTuple):
    """How a batch attends to one kind of page: counts, then the addresses of tables."""

    num_queries: int
    num_splits: int
    queries: int
    splits: int
    pages: Words


class Block(NamedTuple):
    """Neighbouring rows that meet the same weights."""

    row: int
    rows: int
    updates: int = 0  # the address of an adapter's table
    expert: int = 0


class Stream(NamedTuple):
    """A span's rows in the order of its tokens: those that want no logits, then the others."""

    state: int
    start: int
    early_row: int
    early_rows: int
    late_row: int
    late_rows: int


class Batch(NamedTuple):
    """The rows that kernels run on: counts, then the addresses of tables."""

    num_rows: int
    num_blocks: int
    num_adapter_blocks: int
    num_streams: int
    blocks: int
    adapter_blocks: int
    streams: int
    tokens: int
    sources: Words  # for each row, the one that `gather` fills it from


@helper
def token_at(batch: BatchAddress, row: int) -> Token:
    token: Token = read(Token, read(Batch, batch, 0).tokens, row)
    return token


@helper
def features_of(token: Token) -> int:
    """The address of an image token's features; 0 for text."""
    if not token.placement:
        return 0
    placement: Placement = read(Placement, token.placement, 0)
    return placement.features


class Rows:
    """A `Batch`, and its `Paging` for pages and for window pages, at fixed addresses."""

    def __init__(self) -> None:
        self.header = np.zeros(len(Batch._fields), np.int64)
        self.pagings = np.zeros((2, len(Paging._fields)), np.int64)
        self.batch = BatchAddress(address_of(self.header))

    def count(self, field: str) -> Count:
        return Count(self.batch + 8 * Batch._fields.index(field))

    def paging(self, slides: bool) -> PagingAddress:
        return PagingAddress(address_of(self.pagings[int(slides)]))

    def paging_count(self, slides: bool, field: str) -> Count:
        return Count(self.paging(slides) + 8 * Paging._fields.index(field))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a span's indices must stay below."""

    context_length: int
    num_pages: int
    num_window_pages: int
    num_states: int
    image_width: int = 0  # the features of an image's token


class Variant(NamedTuple):
    """The base model, or the model with one adapter."""

    vocab_size: int
    updates: int = 0  # the address of the adapter's table
    changes_head: bool = False


class _Run(NamedTuple):
    """A span's tokens that want logits, or those that do not."""

    wants_no_logits: bool
    updates: int
    first_page: Sequence[int]
    span: int
    first: int
    end: int


class Tables:
    """A step's tables, for all of its rows and for those that want logits."""

    def __init__(self, cache: CacheSpec, fan_out: float) -> None:
        """`fan_out`: into how many pieces one KV head's attention should fall, at least."""
        self._cache, self._fan_out = cache, fan_out
        self.all_rows, self.logit_rows = Rows(), Rows()
        self._memory: list[NDArray[np.int64]] = []

    def fill(
        self, spans: Sequence[Span], limits: Limits, variants: Mapping[str | None, Variant]
    ) -> list[int] | None:
        """Logits come in the order of the spans, or else this returns the row of each."""
        runs = []
        for index, span in enumerate(spans):
            _check(span, self._cache, limits, variants[span.adapter].vocab_size)
            cut, end = len(span.token_ids) - span.num_logits, len(span.token_ids)
            place = variants[span.adapter].updates, tuple(span.pages[:1]), index
            runs += [_Run(True, *place, 0, cut), _Run(False, *place, cut, end)]
        runs = sorted(run for run in runs if run.first < run.end)

        self._memory = []
        tokens: list[Sequence[int]] = []
        adapter_blocks: list[Block] = []
        early, late = [range(0)] * len(spans), [range(0)] * len(spans)
        num_logits = sum(span.num_logits for span in spans)
        for run in runs:
            row, rows = len(tokens), run.end - run.first
            tokens += self._tokens(spans[run.span], run)
            (early if run.wants_no_logits else late)[run.span] = range(row, row + rows)
            if run.updates:
                _extend(adapter_blocks, Block(row, rows, run.updates), num_logits)
        streams = []
        if self._cache.state_bytes:
            if len({span.state for span in spans}) < len(spans):
                raise ValueError("two spans have one state")
            streams = [
                Stream(span.state, span.start, one.start, len(one), other.start, len(other))
                for span, one, other in zip(spans, early, late, strict=True)
            ]

        # An adapter's head needs its rows side by side, so then they are put in order afterwards.
        order = list(chain.from_iterable(late))
        stays_sorted = any(variant.changes_head for variant in variants.values())
        shared = [
            self._keep(table)
            for table in (
                adapter_blocks,
                streams,
                tokens,
                [sorted(order) if stays_sorted else order],
            )
        ]
        for target, rows in ((self.all_rows, len(tokens)), (self.logit_rows, num_logits)):
            blocks = _even_blocks(rows)
            counts = rows, len(blocks), _count_below(adapter_blocks, rows), len(streams)
            target.header[:] = *counts, self._keep(blocks), *shared
        if self._cache.page_bytes:
            self._fill_paging(spans, runs, num_logits, slides=False)
        if self._cache.window_page_bytes:
            self._fill_paging(spans, runs, num_logits, slides=True)
        return order if stays_sorted else None

    def _keep(self, table: Iterable[Sequence[int]]) -> int:
        """The address of a table, good until the next step."""
        self._memory.append(np.fromiter(chain.from_iterable(table), np.int64))
        return address_of(self._memory[-1])

    def _tokens(self, span: Span, run: _Run) -> Iterator[Sequence[int]]:
        has_pages, slides = self._cache.page_bytes, self._cache.window_page_bytes
        start, placement, stride = span.start + run.first, 0, 0
        if span.images:
            self._memory.append(table := _placements(span.images, start, span.start + run.end))
            placement, stride = address_of(table), table.strides[0]
        for at, token_id in enumerate(span.token_ids[run.first : run.end], start):
            page = span.pages[at // PAGE_TOKENS] if has_pages else 0
            window_page = span.window_pages[at // PAGE_TOKENS] if slides else 0
            yield token_id, at, page, window_page, run.updates, span.is_long, placement
            placement += stride

    def _fill_paging(
        self, spans: Sequence[Span], runs: Sequence[_Run], num_logits: int, slides: bool
    ) -> None:
        pages: list[int] = []
        blocks: list[Queries] = []
        row = 0
        for run in runs:
            span = spans[run.span]
            parts = stretches(span.images, span.start + run.first, span.start + run.end)
            for first, end, horizon in parts:
                for start in range(first, end, QUERY_TOKENS):
                    size = min(QUERY_TOKENS, end - start)
                    oldest = max(0, start + 1 - self._cache.window) if slides else 0
                    chunks = oldest // CHUNK_TOKENS, -(-max(start + size, horizon) // CHUNK_TOKENS)
                    blocks.append(Queries(row, size, start, len(pages), *chunks, horizon))
                    row += size
            pages += (span.window_pages if slides else span.pages)[: -(-span.end // PAGE_TOKENS)]
        # A window hides part of a prefix from some sequences, so they cannot read it together.
        queries, splits = self._share_out(blocks, pages, None if slides else num_logits)
        addresses = self._keep(queries), self._keep(splits), self._keep([pages])
        for target, rows in ((self.all_rows, row), (self.logit_rows, num_logits)):
            counts = _count_below(queries, rows), _count_below(splits, rows)
            target.pagings[int(slides)] = *counts, *addresses

    def _share_out(
        self, blocks: Sequence[Queries], pages: Sequence[int], boundary: int | None
    ) -> tuple[list[Queries], list[Split]]:
        """Cut into chunks the blocks that share keys, or would keep other threads waiting."""
        queries, splits, used = [], [], 0
        fair_cost = sum(block.rows * _num_chunks(block) for block in blocks) / self._fan_out
        for group, shared in _by_prefix(blocks, pages, boundary):
            leader, rows = group[0], sum(block.rows for block in group)
            step = max(map(_num_chunks, group))
            is_long = step > 1 and rows * step > fair_cost
            if not (shared or is_long) or used + rows * step > PARTIAL_ROWS:
                queries += group
                continue
            queries += _each_chunk(leader._replace(rows=rows), range(shared), used, step)
            for block in group:
                own = range(max(shared, block.first_chunk), block.end_chunk)
                queries += _each_chunk(block, own, used, step)
                for row in range(block.row, block.row + block.rows):
                    splits.append(Split(row, used, _num_chunks(block)))
                    used += step
        return queries, splits


def _placements(images: PromptImages, start: int, end: int) -> NDArray[np.int64]:
    """A `Placement` for each of these positions."""
    table = np.zeros((end - start, len(Placement._fields)), np.int64)
    table[:, :3] = images.rope_positions(start, end)
    for offset, features in images.features(start, end):
        count, width = features.shape
        table[offset : offset + count, 3] = features.data_ptr() + 4 * width * np.arange(count)
    return table


def _num_chunks(block: Queries) -> int:
    return block.end_chunk - block.first_chunk


def _each_chunk(block: Queries, chunks: range, partial_row: int, step: int) -> list[Queries]:
    row, rows, position, page_list, first, _, horizon = block[:7]
    return [
        Queries(row, rows, position, page_list, c, c + 1, horizon, partial_row + c - first, step)
        for c in chunks
    ]


def _count_below(table: Iterable[Block | Queries | Split], row: int) -> int:
    return sum(entry.row < row for entry in table)


def _even_blocks(rows: int) -> list[Block]:
    if not rows:
        return []
    size = -(-rows // -(-rows // BLOCK_ROWS))
    return [Block(row, min(size, rows - row)) for row in range(0, rows, size)]


def _by_prefix(
    blocks: Sequence[Queries], pages: Sequence[int], boundary: int | None
) -> Iterator[tuple[list[Queries], int]]:
    """Groups of small neighbouring blocks, and how many whole chunks of keys each one shares."""

    def chunk(block: Queries, index: int) -> Sequence[int]:
        start = block.page_list + index * CHUNK_PAGES
        return pages[start : start + CHUNK_PAGES]

    group: list[Queries] = []
    shared = 0
    for block in blocks:
        common = 0
        if group and boundary not in (None, block.row):
            leader = group[0]
            if block.row + block.rows - leader.row <= QUERY_TOKENS:
                most = min(leader.position, block.position) // CHUNK_TOKENS
                while common < most and chunk(leader, common) == chunk(block, common):
                    common += 1
        if common:
            shared = min(shared or common, common)
            group.append(block)
            continue
        if group:
            yield group, shared
        group, shared = [block], 0
    if group:
        yield group, shared


def _extend(table: list[Block], new: Block, boundary: int) -> None:
    """Append rows in blocks, joined to the last entry if it has the same adapter."""
    row, rows, updates, _ = new
    if table and row != boundary:
        last = table[-1]
        if last.updates == updates and last.row + last.rows == row:
            row, rows = last.row, table.pop().rows + rows
    for done in range(0, rows, BLOCK_ROWS):
        table.append(Block(row + done, min(BLOCK_ROWS, rows - done), updates))


def _check(span: Span, cache: CacheSpec, limits: Limits, vocab_size: int) -> None:
    """Raise a ValueError for any index that is out of range."""
    count, end = len(span.token_ids), span.start + len(span.token_ids)
    if not count or not 0 <= span.num_logits <= count:
        raise ValueError(f"a span of {count} tokens cannot give {span.num_logits} rows of logits")
    if span.start < 0 or end > limits.context_length:
        raise ValueError(
            f"positions {span.start}:{end} are outside the context of {limits.context_length}"
        )
    if min(span.token_ids) < 0 or max(span.token_ids) >= vocab_size:
        raise ValueError(f"a token id is outside the vocabulary of {vocab_size}")
    if cache.page_bytes:
        _check_pages(span.pages, 0, end, limits.num_pages)
    if cache.window_page_bytes:
        oldest = max(0, span.start + 1 - cache.window)
        _check_pages(span.window_pages, oldest, end, limits.num_window_pages)
    if cache.state_bytes and not 0 <= span.state < limits.num_states:
        raise ValueError(f"a state is outside the pool of {limits.num_states}")
    if span.images:
        _check_images(span.images, span.start, end, limits.image_width)


def _check_images(images: PromptImages, start: int, end: int, width: int) -> None:
    if images.whole_run_at(end):
        raise ValueError(f"position {end} is inside an image whose tokens must run together")
    for _, features in images.features(start, end):
        is_plain = features.is_cpu and features.dtype == torch.float32 and features.is_contiguous()
        if not is_plain or features.shape[1] < width:
            raise ValueError(f"an image's features must be contiguous float32 [tokens, {width}]")


def _check_pages(pages: Sequence[int], start: int, end: int, num_pages: int) -> None:
    if len(pages) * PAGE_TOKENS < end:
        raise ValueError(f"{len(pages)} pages cannot hold {end} tokens")
    touched = pages[start // PAGE_TOKENS : -(-end // PAGE_TOKENS)]
    if min(touched) < 0 or max(touched) >= num_pages:
        raise ValueError(f"a page is outside the pool of {num_pages}")
