"""The records in which a step is described to the kernels. `tables.py` fills them."""

from typing import NamedTuple, NewType

from ...model import PAGE_TOKENS
from .native import Words, helper, read

BLOCK_ROWS = 96  # the most rows that meet a panel of weights at once; they stay in the L2 cache
QUERY_TOKENS = 16  # the most tokens that attend to a page at once
CHUNK_PAGES = 8  # of keys under one softmax; chunks are then merged
CHUNK_TOKENS = CHUNK_PAGES * PAGE_TOKENS
PARTIAL_ROWS = 1024  # room for the results of chunks that were shared among threads

BatchAddress = NewType("BatchAddress", int)
PagingAddress = NewType("PagingAddress", int)


class Token(NamedTuple):
    """The token that a row of the step stands for."""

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


class QueryBlock(NamedTuple):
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


class SplitRow(NamedTuple):
    """A row whose chunks of keys were shared among threads, so its results need merging."""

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


class RowBlock(NamedTuple):
    """Neighbouring rows that meet the same weights."""

    row: int
    rows: int
    updates: int = 0  # the address of an adapter's table
    expert: int = 0


class SpanRows(NamedTuple):
    """Where a span's tokens lie: first those that want no logits, then those that do."""

    state: int
    start: int
    context_row: int
    context_rows: int
    logit_row: int
    logit_rows: int


class Batch(NamedTuple):
    """The rows that kernels run on: counts, then the addresses of tables."""

    num_rows: int
    num_blocks: int
    num_adapter_blocks: int
    num_spans: int
    blocks: int
    adapter_blocks: int
    span_rows: int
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
