"""The hot loop for floats: a few rows times a panel of weights, with the sums in registers.

A panel is two vectors of output columns wide, stored one step of the inner dimension after
another. Each sum is taken in the order of the steps whatever the tile's height, so a row's result
does not depend on its neighbours, to the last bit.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numba import types
from numba.core import cgutils

from .cache import compiled, cpu_features
from .native import WORD, Product, primitive
from .vectors import LINE_BYTES, Tile, Value, Vectors

T = TypeVar("T")


class Layout(enum.Enum):
    """What one step of a panel holds."""

    FLOAT32 = "float32"  # a weight per column
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"  # column j of both vectors shares a 32-bit word
    BFLOAT16_PAIRS = "bfloat16_pairs"  # two weights per column, which meet two bfloat16 inputs

    def step_bytes(self, tile: Tile) -> int:
        return tile.columns * (2 if self in (Layout.FLOAT16, Layout.BFLOAT16) else 4)


def emit_tile(v: Vectors, layout: Layout, rows: int, panels: int, args: Sequence[Value]) -> None:
    """y = x @ w.T, or y += that, for this many rows and panels."""
    b, step_bytes, has_pairs = v.b, layout.step_bytes(v.tile), layout is Layout.BFLOAT16_PAIRS
    x, x_bytes, w, w_bytes, depth, y, y_bytes, add, ahead, pace = args
    add_product = v.bfloat16_dot if has_pairs else v.multiply_add
    places = list(itertools.product(range(rows), range(2 * panels)))
    sums = {place: cgutils.alloca_once_value(b, v.floats(None)) for place in places}
    inputs = [v.offset(x, x_bytes, row) for row in range(rows)]
    starts = [v.offset(w, w_bytes, panel) for panel in range(panels)]

    with cgutils.for_range(b, depth) as loop:
        for start, line in itertools.product(starts, range(0, step_bytes, LINE_BYTES)):
            v.prefetch(v.offset(b.add(start, v.offset(ahead, line)), loop.index, pace))

        @functools.cache
        def value(row: int) -> Value:
            return v.splat(v.offset(inputs[row], loop.index, 4), v.ints if has_pairs else v.floats)

        @functools.cache
        def weight(vector: int) -> Value:
            step = v.offset(starts[vector // 2], loop.index, step_bytes)
            return _weights(v, layout, step, vector % 2)

        # The shorter side of the tile stays in registers, and the longer one streams past.
        for row, vector in sorted(places, key=lambda place: place[rows < 2 * panels]):
            total = sums[row, vector]
            b.store(add_product(value(row), weight(vector), b.load(total)), total)

    results = {place: b.load(total) for place, total in sums.items()}
    with b.if_else(b.icmp_signed("!=", add, WORD(0))) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for (row, vector), result in results.items():
                    out = v.offset(v.offset(y, y_bytes, row), 4 * v.lanes * vector)
                    v.store(b.fadd(result, v.load(out, v.floats)) if adds else result, out)


def _weights(v: Vectors, layout: Layout, step: Value, half: int) -> Value:
    """One of a step's two vectors, ready to multiply."""
    if layout is Layout.BFLOAT16:
        return v.from_bfloat16(v.load(step, v.ints), half)
    address = v.offset(step, half * layout.step_bytes(v.tile) // 2)
    if layout is Layout.FLOAT16:
        return v.from_float16(v.load(address, v.halves))
    return v.load(address, v.floats if layout is Layout.FLOAT32 else v.ints)


def _rows_for_two_panels(tile: Tile, layout: Layout) -> int:
    """Up to this many rows take two panels at once, as fewer sums would wait on each other."""
    spare = layout is Layout.BFLOAT16  # it needs a register to work in
    return (tile.rows - spare) // 2


def inlined(
    emit: Callable[[Vectors, T, Sequence[Value]], None], tile: Tile, variant: T
) -> Callable[..., None]:
    """A primitive that takes a tuple of ints, and is the IR that `emit` writes for `variant`."""

    def run(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = Vectors(builder, tile, cpu_features())
            emit(vectors, variant, cgutils.unpack_tuple(builder, args[0]))
            return context.get_dummy_value()

        return types.void(types.UniTuple(types.int64, len(arguments))), generate

    return primitive(run)


def _any_tile(tile: Tile, layout: Layout) -> Callable[..., None]:
    """A primitive that jumps to the tile of the height and width asked for."""
    shapes = [(rows + 1, 1) for rows in range(tile.rows)]
    shapes += [(rows + 1, 2) for rows in range(_rows_for_two_panels(tile, layout))]

    def run_tile(_: Any, rows: Any, panels: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = Vectors(builder, tile, cpu_features())
            end = builder.append_basic_block()
            switch = builder.switch(vectors.offset(args[1], args[0], 2), end)
            for rows, panels in shapes:
                block = builder.append_basic_block()
                switch.add_case(WORD(2 * rows + panels), block)
                builder.position_at_end(block)
                emit_tile(vectors, layout, rows, panels, cgutils.unpack_tuple(builder, args[2]))
                builder.branch(end)
            builder.position_at_end(end)
            return context.get_dummy_value()

        ints = types.UniTuple(types.int64, len(arguments))
        return types.void(types.int64, types.int64, ints), generate

    return primitive(run_tile)


@functools.cache
def product_address(tile: Tile, layout: Layout) -> Product:
    """The function behind `matrix.multiply`, for weights in this layout."""
    run_tile, height, few = _any_tile(tile, layout), tile.rows, _rows_for_two_panels(tile, layout)
    step_bytes, output_bytes = layout.step_bytes(tile), 4 * tile.columns

    def product(
        x: int, x_bytes: int, rows: int,
        w: int, w_bytes: int, panels: int, depth: int,
        y: int, y_bytes: int, add: int, ahead: int,
    ) -> None:  # fmt: skip
        # The passes over a panel share one panel's worth of prefetching, so memory never rests.
        pace = step_bytes
        if rows > height:
            passes = (rows + height - 1) // height
            pace = (step_bytes + passes - 1) // passes
        while panels > 0:
            width = 2 if rows <= few and panels > 1 else 1
            row, coming = 0, ahead
            while row < rows:
                left = rows - row
                count = left if left <= height else min(height, (left + 1) // 2)
                source, target = x + row * x_bytes, y + row * y_bytes
                operands = source, x_bytes, w, w_bytes, depth, target, y_bytes, add, coming, pace
                run_tile(count, width, operands)
                row, coming = row + count, coming + depth * pace
            panels, w, y = panels - width, w + width * w_bytes, y + width * output_bytes

    product.__qualname__ = f"product_{layout.value}_{tile.rows}x{tile.columns}"
    return Product(compiled(product, keeps_order=True).address)
