"""Check a step's spans, and turn them into the tables that kernels read.

Rows that want logits come first, so the last layer can stop after them. Within either part, rows
are grouped by adapter and then by prefix. Every id, position and page is checked here, as no
kernel checks any.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...model import PAGE_TOKENS, Span
from .native import address_of

BLOCK_ROWS = 96  # the most rows that meet a panel of weights at once; they stay in the L2 cache
QUERY_TOKENS = 16  # the most tokens that attend to a page at once
CHUNK_PAGES = 8  # of keys under one softmax; chunks are then merged
CHUNK_TOKENS = CHUNK_PAGES * PAGE_TOKENS
PARTIAL_ROWS = 1024  # room for the results of chunks that were shared among threads


class Token(NamedTuple):
    id: int
    position: int
    page: int


class Queries(NamedTuple):
    """Neighbouring rows that read the same pages, and the chunks of keys that they attend to.

    They are tokens of one sequence, or of several that all lie past the chunks that they share.
    """

    row: int
    rows: int
    position: int
    page_list: int  # where the pages start in `Batch.pages`
    first_chunk: int
    end_chunk: int
    partial_row: int = -1  # where the first row's result goes, if other chunks remain
    partial_step: int = 0  # from there to the next row's


class Split(NamedTuple):
    """A row whose chunks were attended to one by one."""

    row: int
    partial_row: int
    chunks: int


class AdapterRows(NamedTuple):
    row: int
    rows: int
    updates: int  # the address of the adapter's table


class Batch(NamedTuple):
    """Counts, then the addresses of tables."""

    num_rows: int
    num_blocks: int
    block_rows: int
    num_queries: int
    num_splits: int
    num_adapter_rows: int
    tokens: int
    pages: int
    queries: int
    splits: int
    adapter_rows: int
    logit_rows: int  # for each row of logits, the row that it comes from


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    context_length: int
    num_pages: int


class _Run(NamedTuple):
    """A span's tokens that want logits, or those that do not."""

    wants_no_logits: bool
    updates: int
    first_page: int
    span: int
    first: int
    end: int


class Tables:
    """Two batches at fixed addresses: all rows of the step, and those that want logits."""

    def __init__(self, fan_out: float, shares: bool) -> None:
        """`fan_out`: into how many pieces one KV head's attention should fall, at least.

        `shares`: sequences may read a prefix together, as no window hides part of it from some.
        """
        self._fan_out, self._shares = fan_out, shares
        self._batches = np.zeros((2, len(Batch._fields)), np.int64)
        self.all_rows, self.logit_rows = map(address_of, self._batches)

    @staticmethod
    def count(batch: int, field: str) -> int:
        """The address of one of a batch's counts."""
        return batch + 8 * Batch._fields.index(field)

    def fill(self, spans: Sequence[Span], limits: Limits, adapters: Mapping[str, int]) -> None:
        pages: list[int] = []
        page_lists, runs = [], []
        for index, span in enumerate(spans):
            page_lists.append(len(pages))
            pages += _checked_pages(span, limits)
            updates = 0 if span.adapter is None else adapters[span.adapter]
            cut, end = len(span.token_ids) - span.num_logits, len(span.token_ids)
            place = updates, span.pages[0], index
            runs += [_Run(True, *place, 0, cut), _Run(False, *place, cut, end)]

        tokens: list[tuple[int, int, int]] = []
        blocks: list[Queries] = []
        adapter_rows: list[AdapterRows] = []
        logit_rows = [range(0)] * len(spans)
        num_logits = sum(span.num_logits for span in spans)
        for run in sorted(run for run in runs if run.first < run.end):
            span, row, rows = spans[run.span], len(tokens), run.end - run.first
            start, page_list = span.start + run.first, page_lists[run.span]
            for position, token_id in enumerate(span.token_ids[run.first : run.end], start):
                tokens.append((token_id, position, pages[page_list + position // PAGE_TOKENS]))
            for done in range(0, rows, QUERY_TOKENS):
                size = min(QUERY_TOKENS, rows - done)
                chunks = -(-(start + done + size) // CHUNK_TOKENS)
                blocks.append(Queries(row + done, size, start + done, page_list, 0, chunks))
            if not run.wants_no_logits:
                logit_rows[run.span] = range(row, row + rows)
            if run.updates:
                _extend(adapter_rows, AdapterRows(row, rows, run.updates), num_logits)
        queries, splits = self._share_out(blocks, pages, num_logits)

        lists: list[Sequence[Sequence[int]]] = [
            tokens,
            [pages],
            queries,
            splits,
            adapter_rows,
            logit_rows,
        ]
        flat = [list(chain.from_iterable(table)) for table in lists]
        self._memory = np.array(list(chain.from_iterable(flat)), np.int64)
        addresses = [address_of(self._memory)]
        for table in flat[:-1]:
            addresses.append(addresses[-1] + 8 * len(table))
        for batch, rows in zip(self._batches, (len(tokens), num_logits), strict=True):
            num_blocks = -(-rows // BLOCK_ROWS)
            counts = [
                sum(entry[0] < rows for entry in table) for table in (queries, splits, adapter_rows)
            ]
            batch[:] = rows, num_blocks, -(-rows // max(1, num_blocks)), *counts, *addresses

    def _share_out(
        self, blocks: Sequence[Queries], pages: Sequence[int], boundary: int
    ) -> tuple[list[Queries], list[Split]]:
        """Cut into chunks the blocks that share keys, or would keep other threads waiting."""
        queries, splits, used = [], [], 0
        fair_cost = sum(block.rows * block.end_chunk for block in blocks) / self._fan_out
        for group, shared in _by_prefix(blocks, pages, boundary if self._shares else None):
            leader, rows = group[0], sum(block.rows for block in group)
            step = max(block.end_chunk for block in group)
            is_long = step > 1 and rows * step > fair_cost
            if not (shared or is_long) or used + rows * step > PARTIAL_ROWS:
                queries += group
                continue
            start = leader.row, rows, leader.position, leader.page_list
            queries += [Queries(*start, c, c + 1, used + c, step) for c in range(shared)]
            for block in group:
                own = range(shared, block.end_chunk)
                queries += [Queries(*block[:4], c, c + 1, used + c, step) for c in own]
                for row in range(block.row, block.row + block.rows):
                    splits.append(Split(row, used, block.end_chunk))
                    used += step
        return queries, splits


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


def _extend(table: list[AdapterRows], new: AdapterRows, boundary: int) -> None:
    """Append rows in blocks, joined to the last entry if it has the same adapter."""
    row, rows, updates = new
    if table and row != boundary:
        last = table[-1]
        if last.updates == updates and last.row + last.rows == row:
            row, rows = last.row, table.pop().rows + rows
    for done in range(0, rows, BLOCK_ROWS):
        table.append(AdapterRows(row + done, min(BLOCK_ROWS, rows - done), updates))


def _checked_pages(span: Span, limits: Limits) -> Sequence[int]:
    """The pages that a span touches, or a ValueError for any index that is out of range."""
    count, end = len(span.token_ids), span.start + len(span.token_ids)
    if not count or not 0 <= span.num_logits <= count:
        raise ValueError(f"a span of {count} tokens cannot give {span.num_logits} rows of logits")
    if span.start < 0 or end > limits.context_length:
        raise ValueError(
            f"positions {span.start}:{end} are outside the context of {limits.context_length}"
        )
    if min(span.token_ids) < 0 or max(span.token_ids) >= limits.vocab_size:
        raise ValueError(f"a token id is outside the vocabulary of {limits.vocab_size}")
    pages = span.pages[: -(-end // PAGE_TOKENS)]
    if len(pages) * PAGE_TOKENS < end:
        raise ValueError(f"{len(pages)} pages cannot hold {end} tokens")
    if min(pages) < 0 or max(pages) >= limits.num_pages:
        raise ValueError(f"a page is outside the pool of {limits.num_pages}")
    return pages
