"""How much work a step is given. `test_model.py` checks that the results are right."""

import ctypes

from runners.pytorch.backends.cpu.tables import Batch
from runners.pytorch.model import Span

from .kit import tables_of


def batch_at(address):
    return Batch(*(ctypes.c_int64 * len(Batch._fields)).from_address(address))


def test_the_last_layer_runs_only_the_rows_that_want_logits():
    tables = tables_of(Span(0, [1] * 100, 0, range(4), 1), Span(1, [1] * 50, 0, [4, 5], 0))
    assert batch_at(tables.all_rows).num_rows == 150
    wanted = batch_at(tables.logit_rows)
    assert (wanted.num_rows, wanted.num_queries) == (1, 1)


def test_an_adapter_is_read_once_however_its_rows_are_scattered():
    spans = [Span(i, [1], 0, [i], 1, "ab"[i % 2]) for i in range(10)]
    tables = tables_of(*spans, adapters={"a": 8, "b": 16})
    assert batch_at(tables.all_rows).num_adapter_rows == 2


def test_a_shared_prefix_is_read_once():
    prefixes = range(32), range(32, 64)  # four chunks each
    spans = [Span(i, [1], 1030, [*prefixes[i % 2], 64 + i], 1) for i in range(8)]
    tables = tables_of(*spans)
    assert batch_at(tables.all_rows).num_queries == 2 * 4 + 8


def test_one_long_sequence_is_shared_among_threads():
    tables = tables_of(Span(0, [1], 2047, range(64), 1), Span(1, [1], 5, [64], 1), fan_out=4)
    assert batch_at(tables.all_rows).num_queries == 8 + 1
