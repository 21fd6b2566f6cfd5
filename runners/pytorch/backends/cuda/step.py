"""A step's spans as the integers that kernels read, sent to the device in one copy."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...model import PAGE_TOKENS, CacheSpec, Span, rope_positions
from ...prompt_images import stretches
from .kernels.attention import TILE_TOKENS, PageTables
from .kernels.lora import MAX_ADAPTER_SLOTS, TILE_ROWS, Tiles
from .kernels.recurrent import Runs

Ints = NDArray[np.int32]
Slots = Mapping[str | None, Sequence[int]]  # of the adapters that have any, by digest


class StepInputs(NamedTuple):
    """One step's inputs, as views of one int32 tensor on the device."""

    ids: Tensor  # [rows]; ~i stands for the token at `last_ids[i]`
    positions: Tensor  # [rows]
    rope_positions: Tensor  # [rows, 3], for multimodal rope
    is_long: Tensor  # [rows]
    full: PageTables
    windowed: PageTables
    runs: Runs
    tiles: Tiles
    wanted: Tensor  # the rows that want logits


class StepLayout:
    """Builds a step's inputs on the host, as arrays to pack into one.

    With `padded_rows` it is laid out for a graph: each token is decoded as a row of its own, and
    every size but that of the page lists, which come last, follows from `padded_rows` alone.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        spec: CacheSpec,
        slots: Slots,
        num_slots: int,
        padded_rows: int | None = None,
    ) -> None:
        sizes = [len(span.token_ids) for span in spans]
        firsts = list(itertools.accumulate(sizes, initial=0))
        count = firsts.pop()
        rows = padded_rows or count
        runs = list(zip(firsts, sizes, strict=True))

        ids: list[int] = []
        pages: list[int] = []
        facts = []
        for span, (first, size) in zip(spans, runs, strict=True):
            ids += span.token_ids if span.last_row is None else [~span.last_row]
            table, used = len(pages), -(-(span.start + size) // PAGE_TOKENS)
            pages += span.pages[:used] if spec.page_bytes else ()
            facts.append((first, span.start, span.is_long, span.state, table, len(pages)))
            pages += span.window_pages[:used] if spec.window_page_bytes else ()
        by_row = np.repeat(_ints(facts).reshape(-1, 6), sizes, 0).T
        first_rows, starts, is_long, states, tables, window_tables = by_row
        offsets = np.arange(count) - first_rows
        positions = _padded(starts + offsets, rows, 0)
        by_axis = np.repeat(positions[:, None], 3, axis=1)
        if any(span.images for span in spans):
            by_axis[:count] = rope_positions(spans)
        horizons = np.zeros((2, rows), dtype=np.int32)  # in full layers, and in windowed ones

        if padded_rows:
            decode = runs = [(row, int(row < count)) for row in range(rows)]
            prefill, wanted = [], []
        else:
            decode = [(first, 1) for first, size in runs if size == 1]
            prefill = [
                tile
                for span, (first, size) in zip(spans, runs, strict=True)
                if size > 1
                for tile in _prefill_tiles(span, first, horizons)
            ]
            wanted = [
                row
                for span, (first, size) in zip(spans, runs, strict=True)
                for row in range(first + size - span.num_logits, first + size)
            ]
        tiles = _lora_tiles(spans, slots)
        # Each adapter in the step has a slot or more, and may leave one tile part full.
        num_tiles = min(rows, rows // TILE_ROWS + num_slots) if num_slots else 0
        tiles += [([], [])] * (num_tiles - len(tiles) if padded_rows else 0)

        self._parts = {
            "ids": _padded(ids, rows, 0),
            "positions": positions,
            "rope_positions": by_axis,
            "horizons": horizons[0],
            "window_horizons": horizons[1],
            "is_long": _padded(is_long, rows, 0),
            "offsets": _padded(offsets, rows, 0),
            "states": _padded(states, rows, 0),
            "tables": _padded(tables, rows, -1),
            "window_tables": _padded(window_tables, rows, -1),
            "decode": _ints(decode),
            "prefill": _ints(prefill),
            "runs": _ints(runs),
            "wanted": _ints(wanted),
            "tile_rows": _ints([_padded(each, TILE_ROWS, -1) for each, _ in tiles]),
            "tile_slots": _ints([_padded(each, MAX_ADAPTER_SLOTS, -1) for _, each in tiles]),
            "tile_counts": _ints([len(each) for _, each in tiles]),
            "pages": _ints(pages),
        }

    def packed(self) -> Ints:
        """Join the arrays. Each is aligned to 16 bytes, or Triton would compile a kernel anew."""
        parts = self._parts.values()
        return np.concatenate([_padded(part.ravel(), _aligned(part.size), 0) for part in parts])

    def views(self, packed: Tensor) -> StepInputs:
        """Find the inputs in a copy of `packed()`, which may have room for longer page lists."""
        at, part = 0, {}
        for name, array in self._parts.items():
            part[name] = packed[at:] if name == "pages" else packed[at : at + array.size]
            at += _aligned(array.size)
        positions = part["positions"]
        shared = part["pages"], part["decode"].view(-1, 2), part["prefill"].view(-1, 2)
        return StepInputs(
            ids=part["ids"],
            positions=positions,
            rope_positions=part["rope_positions"].view(-1, 3),
            is_long=part["is_long"],
            full=PageTables(positions, part["horizons"], part["tables"], *shared),
            windowed=PageTables(positions, part["window_horizons"], part["window_tables"], *shared),
            runs=Runs(positions, part["offsets"], part["states"], part["runs"].view(-1, 2)),
            tiles=Tiles(
                part["tile_rows"].view(-1, TILE_ROWS),
                part["tile_slots"].view(-1, MAX_ADAPTER_SLOTS),
                part["tile_counts"],
            ),
            wanted=part["wanted"],
        )


def rows_by_adapter(
    spans: Sequence[Span], *, of_logits: bool = False
) -> dict[str | None, list[int]]:
    """Return each adapter's rows among a step's tokens, or among its logits."""
    rows: dict[str | None, list[int]] = {}
    first = 0
    for span in spans:
        size = span.num_logits if of_logits else len(span.token_ids)
        rows.setdefault(span.adapter, []).extend(range(first, first + size))
        first += size
    return rows


def _prefill_tiles(span: Span, first_row: int, horizons: Ints) -> list[tuple[int, int]]:
    """Cut a span into tiles that cross no bidirectional image's edge, and fill in `horizons`."""
    shift = first_row - span.start
    for has_window, of_kind in zip((False, True), horizons, strict=True):
        parts = stretches(span.images, span.start, span.end, has_window)  # both have the same cuts
        for start, end, horizon in parts:
            of_kind[start + shift : end + shift] = horizon
    return [
        (at + shift, min(TILE_TOKENS, end - at))
        for start, end, _ in parts
        for at in range(start, end, TILE_TOKENS)
    ]


def _lora_tiles(spans: Sequence[Span], slots: Slots) -> list[tuple[Sequence[int], Sequence[int]]]:
    return [
        (rows[at : at + TILE_ROWS], slots[digest])
        for digest, rows in (rows_by_adapter(spans) if slots else {}).items()
        if digest in slots
        for at in range(0, len(rows), TILE_ROWS)
    ]


def _ints(values: Sequence[object]) -> Ints:
    return np.array(values, dtype=np.int32)


def _padded(values: Sequence[int] | NDArray[np.integer], size: int, filler: int) -> Ints:
    array = np.full(size, filler, dtype=np.int32)
    array[: len(values)] = values
    return array


def _aligned(size: int) -> int:
    return size + -size % 4
