"""How much work a step is given. `test_model.py` checks that the results are right."""

import dataclasses

import pytest

from runners.pytorch.backends.cpu.records import Batch, Paging
from runners.pytorch.model import NO_PAGE, Span

from .kit import tables_of


def batch_at(rows):
    return Batch(*rows.header)


def num_queries(rows, slides=False):
    return Paging(*rows.pagings[int(slides)]).num_queries


def test_the_last_layer_runs_only_the_rows_that_want_logits():
    tables = tables_of(Span(0, [1] * 100, 0, range(4), 1), Span(1, [1] * 50, 0, [4, 5], 0))
    assert batch_at(tables.all_rows).num_rows == 150
    assert (batch_at(tables.logit_rows).num_rows, num_queries(tables.logit_rows)) == (1, 1)


def test_an_adapter_is_read_once_however_its_rows_are_scattered():
    spans = [Span(i, [1], 0, [i], 1, "ab"[i % 2]) for i in range(10)]
    tables = tables_of(*spans, adapters={"a": 8, "b": 16})
    assert batch_at(tables.all_rows).num_adapter_blocks == 2


def test_a_shared_prefix_is_read_once():
    prefixes = range(32), range(32, 64)  # four chunks each
    spans = [Span(i, [1], 1030, [*prefixes[i % 2], 64 + i], 1) for i in range(8)]
    tables = tables_of(*spans)
    assert num_queries(tables.all_rows) == 2 * 4 + 8


def test_one_long_sequence_is_shared_among_threads():
    tables = tables_of(Span(0, [1], 2047, range(64), 1), Span(1, [1], 5, [64], 1), fan_out=4)
    assert num_queries(tables.all_rows) == 8 + 1


def test_only_the_chunks_inside_a_window_are_shared_out():
    span = Span(0, [1], 2047, range(64), 1, window_pages=[NO_PAGE] * 48 + [*range(16)])
    tables = tables_of(span, fan_out=4, window_page_bytes=1, window=512)
    assert num_queries(tables.all_rows, slides=True) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"window_pages": [NO_PAGE, NO_PAGE, 5]}, "a page is outside"),
        ({"window_pages": [NO_PAGE, 4]}, "2 pages cannot hold 71"),
        ({"state": 9}, "a state is outside"),
        ({"state": -1}, "a state is outside"),
        ({"state": 0}, "two spans have one state"),
    ],
)
def test_a_bad_window_page_or_state_never_reaches_a_kernel(change, words):
    cache = {"window_page_bytes": 1, "window": 20, "state_bytes": 1}
    first = Span(0, [1], 70, range(3), 1, window_pages=[NO_PAGE, 4, 5])
    second = dataclasses.replace(first, state=1)
    tables_of(first, second, **cache)
    with pytest.raises(ValueError, match=words):
        tables_of(first, dataclasses.replace(second, **change), **cache)
