"""Runs all layers of an encoder in one call into compiled code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...pytorch.backends.cpu.arena import Arena, return_freed_memory
from ...pytorch.backends.cpu.cache import cpu_features
from ...pytorch.backends.cpu.formats import FLOAT32
from ...pytorch.backends.cpu.native import NO_FLOATS, Buffer, Count, Floats, address_of, round_up
from ...pytorch.backends.cpu.threads import Call, Phase, Plan, ThreadPool
from ...pytorch.backends.cpu.tile import Layout, product_address
from ...pytorch.backends.cpu.vectors import PORTABLE, TILE_NAMES, best_tile
from ...pytorch.lora import Patch
from ..batch import PackedBatch
from . import attention
from .attention import Attend, attend
from .families import family_of
from .fixed_point import FIXED_POINT
from .rowwise import BLOCK_ROWS, Rows, finish_layer, project
from .weights import LayerTable, Weights

FIRST_ROWS = 2048  # buffers start this large, and grow if a batch needs it
SPARE_CELLS = 64  # after each row, as products write and attention reads whole panels


class _Table:
    """Records of ints that change from batch to batch, and their number."""

    def __init__(self, arena: Arena, capacity: int, fields: int) -> None:
        self._records = arena.take(capacity * fields, np.int64).reshape(capacity, fields)
        self._count = arena.take(1, np.int64)
        self.address, self.count = address_of(self._records), Count(address_of(self._count))

    def fill(self, records: Sequence[Sequence[int]]) -> None:
        self._records[: len(records)], self._count[0] = records, len(records)


class _Workspace:
    """The buffers and tables for batches of up to `rows` tokens."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows, arena = rows, Arena()
        self.hidden, self.first_hidden, self.attended, self.queries, self.keys, self.values = (
            arena.buffer(rows + attention.WIDEST_PANEL, width + SPARE_CELLS) for _ in range(6)
        )
        self.spans = _Table(arena, rows, 2)
        self.token_blocks, self.job_blocks = _Table(arena, rows, 3), _Table(arena, rows, 3)


class CompiledLayers:
    """From embedded tokens to the last hidden states. `close` ends its threads.

    With `only_first_tokens`, the last layer works out only the first row of each job.
    """

    def __init__(
        self,
        network: Any,
        context_length: int,
        threads: int,
        *,
        may_round: bool,
        only_first_tokens: bool,
    ) -> None:
        family = family_of(network.config)
        assert family
        self._tile = best_tile(cpu_features())
        self._is_fixed_point = may_round and self._tile != PORTABLE
        form = FIXED_POINT if self._is_fixed_point else FLOAT32
        self._weights = Weights(network, family, form, self._tile)
        self._tables: dict[str | None, LayerTable] = {None: self._weights.base}
        self._context_length, self._only_first_tokens = context_length, only_first_tokens
        self._heads: int = network.config.num_attention_heads
        self._items_per_job = min(self._heads, threads)  # of attention
        self._head_dim = self._weights.width // self._heads
        self._distance_bias = _distance_bias(network, context_length)
        # An odd number of cache lines spreads the cache sets.
        self._scratch_row_bytes = 64 * (round_up(self._weights.widest + SPARE_CELLS, 16) // 16 | 1)
        self._make_room(FIRST_ROWS)
        for_rows = 3 * BLOCK_ROWS * self._scratch_row_bytes
        for_attention = attention.scratch_bytes(context_length, self._head_dim)
        self._threads = ThreadPool(threads, max(for_rows, for_attention))
        self.description = (
            f"{TILE_NAMES[self._tile]} kernels with {form.name} weights, "
            f"{threads} thread{'s' * (threads > 1)}"
        )
        return_freed_memory()

    def load_adapter(self, digest: str, patches: Mapping[str, Patch]) -> int:
        """Returns the bytes that it takes."""
        table = self._tables[digest] = self._weights.adapted(patches)
        return table.size_bytes

    def unload_adapter(self, digest: str) -> None:
        self._tables.pop(digest, None)

    def run(self, embedded: NDArray[np.float32], batch: PackedBatch) -> NDArray[np.float32]:
        """Both arrays are [num_tokens, hidden]. The result is good until the next call."""
        if batch.lengths.min() < 1 or batch.lengths.max() > self._context_length:
            raise ValueError("a job is empty, or longer than the context")  # kernels check nothing
        if len(embedded) > self._space.rows:
            self._make_room(2 * len(embedded))
        space, width = self._space, self._weights.width
        # Held for the whole batch, whatever another thread unloads.
        tables = [self._tables[group.adapter] for group in batch.groups]
        space.spans.fill(np.stack([batch.starts, batch.lengths], axis=1).tolist())
        space.token_blocks.fill(self._blocks([g.num_tokens for g in batch.groups], tables))
        hidden = space.hidden[: len(embedded), :width]
        hidden[:] = embedded
        self._threads.run(self._body)
        if self._only_first_tokens:
            space.job_blocks.fill(self._blocks([g.num_jobs for g in batch.groups], tables))
            firsts = space.first_hidden[: len(batch.jobs), :width]
            firsts[:] = hidden[batch.starts]
            self._threads.run(self._ending)
            hidden[batch.starts] = firsts
        else:
            self._threads.run(self._ending)
        return hidden

    def close(self) -> None:
        self._threads.close()

    def _blocks(self, sizes: list[int], tables: list[LayerTable]) -> list[tuple[int, int, int]]:
        """Cut each adapter's rows into blocks of whole tiles, so that the threads end together."""
        rows, threads = sum(sizes), self._threads.threads
        count = round_up(-(-rows // BLOCK_ROWS), threads)
        step = round_up(-(-rows // count), self._tile.rows)
        blocks, start = [], 0
        for size, table in zip(sizes, tables, strict=True):
            end = start + size
            blocks += [
                (row, min(step, end - row), table.address) for row in range(start, end, step)
            ]
            start = end
        return blocks

    def _make_room(self, rows: int) -> None:
        """Make the buffers, and the two plans on them: up to the last attention, and the rest."""
        space = _Workspace(rows, self._weights.width)
        queries, keys, values = map(Buffer.of, (space.queries, space.keys, space.values))
        rowwise = Rows(
            blocks=space.token_blocks.address,
            layer=0,
            is_fixed_point=self._is_fixed_point,
            scratch_row_bytes=self._scratch_row_bytes,
            hidden=Buffer.of(space.hidden),
            attended=Buffer.of(space.attended),
            queries=queries,
            keys=keys,
            values=values,
        )
        bias = self._distance_bias
        attending = Attend(
            spans=space.spans.address,
            items_per_job=self._items_per_job,
            heads=self._heads,
            head_dim=self._head_dim,
            product=product_address(self._tile, Layout.FLOAT32),
            columns=self._tile.columns,
            context_length=self._context_length,
            distance_bias=NO_FLOATS if bias is None else Floats(address_of(bias)),
            queries=queries,
            keys=keys,
            values=values,
            only_first=False,
            y=rowwise.attended,
        )
        phases, last_layer = [], self._weights.num_layers - 1
        for layer in range(last_layer + 1):
            calls = [Call(finish_layer, rowwise._replace(layer=layer - 1))] if layer else []
            calls.append(Call(project, rowwise._replace(layer=layer)))
            phases.append(Phase(calls, space.token_blocks.count, is_uneven=True))
            only_first = self._only_first_tokens and layer == last_layer
            calls = [Call(attend, attending._replace(only_first=only_first))]
            phases.append(
                Phase(calls, space.spans.count, times=self._items_per_job, is_uneven=True)
            )
        blocks, hidden = space.token_blocks, space.hidden
        if self._only_first_tokens:
            blocks, hidden = space.job_blocks, space.first_hidden
        last = rowwise._replace(blocks=blocks.address, layer=last_layer, hidden=Buffer.of(hidden))
        ending = [Phase([Call(finish_layer, last)], blocks.count, is_uneven=True)]
        self._space, self._body, self._ending = space, Plan(phases), Plan(ending)


def _distance_bias(network: Any, context_length: int) -> NDArray[np.float32] | None:
    """MPNet's bias of attention, for keys from far before the query to far after it."""
    if network.config.model_type != "mpnet":
        return None
    square = network.base_model.encoder.compute_position_bias(torch.empty(1, context_length))[0]
    before, after = square[:, -1, :-1], square[:, 0]  # the last query's keys, and the first's
    return torch.cat([before, after], dim=1).numpy()
