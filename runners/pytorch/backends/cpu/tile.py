"""The one hot loop: a few rows times a panel of weights, with the sums held in registers.

A panel is two vectors of output columns wide, stored one step of the inner dimension after
another. Each sum is taken in the order of the steps whatever the tile's height, so a row's result
does not depend on its neighbours, to the last bit.
"""

import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .cache import compiled, cpu_features
from .native import WORD, Product, primitive

I8, I16, I32, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
LINE_BYTES = 64


class Layout(enum.Enum):
    """What one step of a panel holds."""

    FLOAT32 = "float32"  # a weight per column
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"  # column j of both vectors shares a 32-bit word
    # Two weights per column, which meet a pair of int16 activations. A float32 scale per column
    # follows the last step, and one per row follows the row's last pair.
    INT8 = "int8"


class Tile(NamedTuple):
    """The block of sums that fits a CPU's registers."""

    lanes: int  # floats in a vector
    rows: int

    @property
    def columns(self) -> int:
        return 2 * self.lanes

    def step_bytes(self, layout: Layout) -> int:
        return self.columns * (4 if layout is Layout.FLOAT32 else 2)


AVX512, AVX2, PORTABLE = Tile(16, 8), Tile(8, 6), Tile(4, 4)
TILE_NAMES = {AVX512: "AVX-512", AVX2: "AVX2", PORTABLE: "portable"}


def best_tile() -> Tile:
    features = cpu_features()
    if "avx512bw" in features:
        return AVX512
    return AVX2 if {"avx2", "fma"} <= features else PORTABLE


class _Emitter:
    """Writes the IR of tiles in one layout."""

    def __init__(self, builder: Any, tile: Tile, layout: Layout, features: set[str]) -> None:
        self.b, self.tile, self.layout, self.features = builder, tile, layout, features
        self.floats, self.ints = ir.VectorType(FLOAT, tile.lanes), ir.VectorType(I32, tile.lanes)
        self.shorts = ir.VectorType(I16, 2 * tile.lanes)

    def emit(self, rows: int, panels: int, args: Any) -> None:
        b, lanes, step_bytes = self.b, self.tile.lanes, self.tile.step_bytes(self.layout)
        x, x_bytes, w, w_bytes, depth, y, y_bytes, add, ahead, pace = args
        is_int8 = self.layout is Layout.INT8
        zero = (self.ints if is_int8 else self.floats)(None)
        places = list(itertools.product(range(rows), range(2 * panels)))
        sums = {place: cgutils.alloca_once_value(b, zero) for place in places}
        inputs = [self.offset(x, x_bytes, row) for row in range(rows)]
        starts = [self.offset(w, w_bytes, panel) for panel in range(panels)]

        with cgutils.for_range(b, depth) as loop:
            for start, line in itertools.product(starts, range(0, step_bytes, LINE_BYTES)):
                self.prefetch(self.offset(b.add(start, b.add(ahead, WORD(line))), loop.index, pace))

            @functools.cache
            def value(row: int) -> Any:
                return self.splat(self.offset(inputs[row], loop.index, 4), zero.type)

            @functools.cache
            def weight(vector: int) -> Any:
                step = self.offset(starts[vector // 2], loop.index, step_bytes)
                return self.widen(step, vector % 2)

            # The shorter side of the tile stays in registers, and the longer one streams past.
            for row, vector in sorted(places, key=lambda place: place[rows < 2 * panels]):
                total = sums[row, vector]
                b.store(self.add_product(b.load(total), value(row), weight(vector)), total)

        results = {place: b.load(total) for place, total in sums.items()}
        if is_int8:
            for (row, vector), total in results.items():
                scales = self.offset(starts[vector // 2], depth, step_bytes)
                by_column = self.load(b.add(scales, WORD(vector % 2 * 4 * lanes)), self.floats)
                by_row = self.splat(self.offset(inputs[row], depth, 4), self.floats)
                scaled = b.fmul(b.sitofp(total, self.floats), by_column)
                results[row, vector] = b.fmul(scaled, by_row)
        with b.if_else(b.icmp_signed("!=", add, WORD(0))) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch:
                    for (row, vector), result in results.items():
                        out = b.add(self.offset(y, y_bytes, row), WORD(4 * lanes * vector))
                        final = b.fadd(result, self.load(out, self.floats)) if adds else result
                        b.store(final, b.inttoptr(out, self.floats.as_pointer()), align=4)

    def widen(self, step: Any, half: int) -> Any:
        """One of a step's two vectors, ready to multiply."""
        b, lanes = self.b, self.tile.lanes
        if self.layout is Layout.BFLOAT16:
            both = self.load(step, self.ints)
            bits = b.and_(both, self.ints(-1 << 16)) if half else b.shl(both, self.ints(16))
            return b.bitcast(bits, self.floats)
        address = b.add(step, WORD(half * self.tile.step_bytes(self.layout) // 2))
        if self.layout is Layout.INT8:
            return b.sext(self.load(address, ir.VectorType(I8, 2 * lanes)), self.shorts)
        if self.layout is Layout.FLOAT16:
            return self.from_float16(self.load(address, ir.VectorType(I16, lanes)))
        return self.load(address, self.floats)

    def from_float16(self, bits: Any) -> Any:
        b = self.b
        if "f16c" in self.features or "neon" in self.features:
            halves = b.bitcast(bits, ir.VectorType(ir.HalfType(), self.tile.lanes))
            return b.fpext(halves, self.floats)
        # LLVM would call a library that may be absent. Move the fields, then mend the exponent.
        moved = b.and_(b.shl(b.sext(bits, self.ints), self.ints(13)), self.ints(~0x70000000))
        return b.fmul(b.bitcast(moved, self.floats), self.floats(2.0**112))

    def add_product(self, total: Any, value: Any, weight: Any) -> Any:
        b, lanes = self.b, self.tile.lanes
        if self.layout is not Layout.INT8:
            return self.call(f"llvm.fmuladd.v{lanes}f32", self.floats, value, weight, total)
        pairs = b.bitcast(value, self.shorts)
        feature, name = {
            4: ("sse2", "sse2.pmadd.wd"),
            8: ("avx2", "avx2.pmadd.wd"),
            16: ("avx512bw", "avx512.pmaddw.d.512"),
        }[lanes]
        if feature in self.features:
            return b.add(total, self.call(f"llvm.x86.{name}", self.ints, pairs, weight))
        wide = ir.VectorType(I32, 2 * lanes)
        products = b.mul(b.sext(pairs, wide), b.sext(weight, wide))
        even, odd = (self.ints(list(range(first, 2 * lanes, 2))) for first in (0, 1))
        halves = (b.shuffle_vector(products, products, picks) for picks in (even, odd))
        return b.add(total, b.add(*halves))

    def offset(self, address: Any, count: Any, size: Any) -> Any:
        return self.b.add(address, self.b.mul(count, WORD(size) if type(size) is int else size))

    def load(self, address: Any, kind: Any) -> Any:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=4)

    def splat(self, address: Any, kind: Any) -> Any:
        first = self.b.insert_element(kind(None), self.load(address, kind.element), I32(0))
        return self.b.shuffle_vector(first, first, self.ints(None))

    def prefetch(self, address: Any) -> None:
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)


def _rows_for_two_panels(tile: Tile, layout: Layout) -> int:
    """Up to this many rows take two panels at once, as fewer sums would wait on each other."""
    spare = layout in (Layout.BFLOAT16, Layout.INT8)  # these need a register to work in
    return (tile.rows - spare) // 2


def _any_tile(tile: Tile, layout: Layout) -> Callable[..., None]:
    """A primitive that jumps to the tile of the height and width asked for."""
    shapes = [(rows + 1, 1) for rows in range(tile.rows)]
    shapes += [(rows + 1, 2) for rows in range(_rows_for_two_panels(tile, layout))]

    def run_tile(_: Any, rows: Any, panels: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            emitter = _Emitter(builder, tile, layout, cpu_features())
            end = builder.append_basic_block()
            switch = builder.switch(emitter.offset(args[1], args[0], 2), end)
            for rows, panels in shapes:
                block = builder.append_basic_block()
                switch.add_case(WORD(2 * rows + panels), block)
                builder.position_at_end(block)
                emitter.emit(rows, panels, cgutils.unpack_tuple(builder, args[2]))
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
    step_bytes, output_bytes = tile.step_bytes(layout), 4 * tile.columns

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
