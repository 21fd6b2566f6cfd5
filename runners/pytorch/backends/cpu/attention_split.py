"""Cuts a step's attention into items, so that threads end together and read a prefix once."""

from collections.abc import Iterator, Sequence

from .records import CHUNK_PAGES, CHUNK_TOKENS, PARTIAL_ROWS, QUERY_TOKENS, QueryBlock, SplitRow


def split_attention(
    blocks: Sequence[QueryBlock], pages: Sequence[int], boundary: int | None, fan_out: float
) -> tuple[list[QueryBlock], list[SplitRow]]:
    """Cut into chunks the blocks that share keys, or would keep other threads waiting.

    No group of blocks crosses the row `boundary`. If that is None, no blocks share keys.
    """
    queries, splits, used = [], [], 0
    fair_cost = sum(block.rows * _num_chunks(block) for block in blocks) / fan_out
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
                splits.append(SplitRow(row, used, _num_chunks(block)))
                used += step
    return queries, splits


def _num_chunks(block: QueryBlock) -> int:
    return block.end_chunk - block.first_chunk


def _each_chunk(block: QueryBlock, chunks: range, partial_row: int, step: int) -> list[QueryBlock]:
    return [
        block._replace(
            first_chunk=chunk,
            end_chunk=chunk + 1,
            partial_row=partial_row + chunk - block.first_chunk,
            partial_step=step,
        )
        for chunk in chunks
    ]


def _by_prefix(
    blocks: Sequence[QueryBlock], pages: Sequence[int], boundary: int | None
) -> Iterator[tuple[list[QueryBlock], int]]:
    """Groups of small neighbouring blocks, and how many whole chunks of keys each one shares."""

    def chunk(block: QueryBlock, index: int) -> Sequence[int]:
        start = block.page_list + index * CHUNK_PAGES
        return pages[start : start + CHUNK_PAGES]

    group: list[QueryBlock] = []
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
