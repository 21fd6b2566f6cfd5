"""Turns a step's spans into the tables that kernels read.

Rows that want logits come first, so the last layer can stop after them. Within either part, rows
are grouped by adapter and then by prefix.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model import PAGE_TOKENS, CacheSpec, Span
from ...prompt_images import PromptImages, stretches
from .attention_split import split_attention
from .native import Count, address_of
from .records import (
    BLOCK_ROWS,
    CHUNK_TOKENS,
    QUERY_TOKENS,
    Batch,
    BatchAddress,
    Paging,
    PagingAddress,
    Placement,
    QueryBlock,
    RowBlock,
    SpanRows,
    SplitRow,
)
from .span_checks import Limits, check_span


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


class Variant(NamedTuple):
    """The base model, or the model with one adapter."""

    vocab_size: int
    updates: int = 0  # the address of the adapter's table
    changes_head: bool = False


class _SpanPart(NamedTuple):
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
        """Each KV head's attention is cut into at least `fan_out` items, where it can be."""
        self._cache, self._fan_out = cache, fan_out
        self.all_rows, self.logit_rows = Rows(), Rows()
        self._memory: list[NDArray[np.int64]] = []

    def fill(
        self, spans: Sequence[Span], limits: Limits, variants: Mapping[str | None, Variant]
    ) -> list[int] | None:
        """Write the tables for one step.

        Returns None if the logits will come in the order of the spans, and otherwise their rows.
        """
        parts = []
        for index, span in enumerate(spans):
            check_span(span, self._cache, limits, variants[span.adapter].vocab_size)
            cut, end = len(span.token_ids) - span.num_logits, len(span.token_ids)
            place = variants[span.adapter].updates, tuple(span.pages[:1]), index
            parts += [_SpanPart(True, *place, 0, cut), _SpanPart(False, *place, cut, end)]
        parts = sorted(part for part in parts if part.first < part.end)

        self._memory = []
        tokens: list[Sequence[int]] = []
        adapter_blocks: list[RowBlock] = []
        context_rows, logit_rows = [range(0)] * len(spans), [range(0)] * len(spans)
        num_logits = sum(span.num_logits for span in spans)
        for part in parts:
            row, rows = len(tokens), part.end - part.first
            tokens += self._tokens(spans[part.span], part)
            (context_rows if part.wants_no_logits else logit_rows)[part.span] = range(
                row, row + rows
            )
            if part.updates:
                _append_rows(adapter_blocks, RowBlock(row, rows, part.updates), num_logits)
        span_rows = []
        if self._cache.state_bytes:
            if len({span.state for span in spans}) < len(spans):
                raise ValueError("two spans have one state")
            span_rows = [
                SpanRows(span.state, span.start, one.start, len(one), other.start, len(other))
                for span, one, other in zip(spans, context_rows, logit_rows, strict=True)
            ]

        # An adapter's head needs its rows side by side, so then they are put in order afterwards.
        order = list(chain.from_iterable(logit_rows))
        stays_sorted = any(variant.changes_head for variant in variants.values())
        shared = [
            self._keep(table)
            for table in (
                adapter_blocks,
                span_rows,
                tokens,
                [sorted(order) if stays_sorted else order],
            )
        ]
        for target, rows in ((self.all_rows, len(tokens)), (self.logit_rows, num_logits)):
            blocks = _even_blocks(rows)
            counts = rows, len(blocks), _count_below(adapter_blocks, rows), len(span_rows)
            target.header[:] = *counts, self._keep(blocks), *shared
        if self._cache.page_bytes:
            self._fill_paging(spans, parts, num_logits, slides=False)
        if self._cache.window_page_bytes:
            self._fill_paging(spans, parts, num_logits, slides=True)
        return order if stays_sorted else None

    def _keep(self, table: Iterable[Sequence[int]]) -> int:
        """The address of a table, good until the next step."""
        self._memory.append(np.fromiter(chain.from_iterable(table), np.int64))
        return address_of(self._memory[-1])

    def _tokens(self, span: Span, part: _SpanPart) -> Iterator[Sequence[int]]:
        has_pages, slides = self._cache.page_bytes, self._cache.window_page_bytes
        start, placement, stride = span.start + part.first, 0, 0
        if span.images:
            self._memory.append(table := _placements(span.images, start, span.start + part.end))
            placement, stride = address_of(table), table.strides[0]
        for at, token_id in enumerate(span.token_ids[part.first : part.end], start):
            page = span.pages[at // PAGE_TOKENS] if has_pages else 0
            window_page = span.window_pages[at // PAGE_TOKENS] if slides else 0
            yield token_id, at, page, window_page, part.updates, span.is_long, placement
            placement += stride

    def _fill_paging(
        self, spans: Sequence[Span], parts: Sequence[_SpanPart], num_logits: int, slides: bool
    ) -> None:
        pages: list[int] = []
        blocks: list[QueryBlock] = []
        row = 0
        for part in parts:
            span = spans[part.span]
            pieces = stretches(span.images, span.start + part.first, span.start + part.end, slides)
            for first, end, horizon in pieces:
                for start in range(first, end, QUERY_TOKENS):
                    size = min(QUERY_TOKENS, end - start)
                    oldest = max(0, start + 1 - self._cache.window) if slides else 0
                    chunks = oldest // CHUNK_TOKENS, -(-max(start + size, horizon) // CHUNK_TOKENS)
                    blocks.append(QueryBlock(row, size, start, len(pages), *chunks, horizon))
                    row += size
            pages += (span.window_pages if slides else span.pages)[: -(-span.end // PAGE_TOKENS)]
        # A window hides part of a prefix from some sequences, so they cannot read it together.
        queries, splits = split_attention(
            blocks, pages, None if slides else num_logits, self._fan_out
        )
        addresses = self._keep(queries), self._keep(splits), self._keep([pages])
        for target, rows in ((self.all_rows, row), (self.logit_rows, num_logits)):
            counts = _count_below(queries, rows), _count_below(splits, rows)
            target.pagings[int(slides)] = *counts, *addresses


def _placements(images: PromptImages, start: int, end: int) -> NDArray[np.int64]:
    """A `Placement` for each of these positions."""
    table = np.zeros((end - start, len(Placement._fields)), np.int64)
    table[:, :3] = images.rope_positions(start, end)
    for offset, features in images.features(start, end):
        count, width = features.shape
        table[offset : offset + count, 3] = features.data_ptr() + 4 * width * np.arange(count)
    return table


def _count_below(table: Iterable[RowBlock | QueryBlock | SplitRow], row: int) -> int:
    return sum(entry.row < row for entry in table)


def _even_blocks(rows: int) -> list[RowBlock]:
    if not rows:
        return []
    size = -(-rows // -(-rows // BLOCK_ROWS))
    return [RowBlock(row, min(size, rows - row)) for row in range(0, rows, size)]


def _append_rows(table: list[RowBlock], new: RowBlock, boundary: int) -> None:
    """Append rows in blocks, joined to the last entry if it has the same adapter."""
    row, rows, updates, _ = new
    if table and row != boundary:
        last = table[-1]
        if last.updates == updates and last.row + last.rows == row:
            row, rows = last.row, table.pop().rows + rows
    for done in range(0, rows, BLOCK_ROWS):
        table.append(RowBlock(row + done, min(BLOCK_ROWS, rows - done), updates))
