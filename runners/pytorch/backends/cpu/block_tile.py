"""The hot loop for quantized weights.

It unpacks one group of a panel's codes into registers, and takes every row past them. Rows come as
8-bit codes with a scale for each group, so dot products are exact integers. Each row adds up its
groups in order, so its result does not depend on its neighbours, to the last bit.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from ...checkpoints.blocks import GROUP, BlockType
from .block_types import EACH_BYTE, Block, Run
from .cache import compiled, cpu_features
from .native import WORD, Product, Widen, primitive
from .vectors import LINE_BYTES, ByteDot, Tile, Value, Vectors

# A row's group is its codes, then these float32s: its scale, and sums of the values it stands for.
SCALE_AT, SUM_AT, HALF_SUMS_AT, GROUP_BYTES = GROUP, GROUP + 4, GROUP + 8, GROUP + 16
TILE_ROWS = 4
PASS_ROWS = 32  # taken through a run of panels at a time, so that they stay in the L2 cache


def emit_product(v: Vectors, kind: BlockType, args: Sequence[Value]) -> None:
    """y = x @ w.T, for one panel of `depth` blocks."""
    x, x_bytes, rows, w, depth, y, y_bytes, ahead = args
    b = v.b
    with b.if_else(b.icmp_signed("==", rows, WORD(1))) as (one_row, many_rows):
        with one_row:  # its sums stay in registers
            sums = [cgutils.alloca_once_value(b, v.floats(None)) for _ in (0, 1)]
            for weights, offset in _groups(v, kind, w, depth, ahead):
                _add_group(v, weights, [b.add(x, offset)], [sums])
            for total, target in zip(sums, _outputs(v, y), strict=True):
                b.store(b.load(total), target, align=4)
        with many_rows:
            with cgutils.for_range(b, rows) as row:
                for target in _outputs(v, v.offset(y, row.index, y_bytes)):
                    b.store(v.floats(None), target, align=4)
            whole = b.sub(rows, b.urem(rows, WORD(TILE_ROWS)))
            for weights, offset in _groups(v, kind, w, depth, ahead):
                for start, end, height in ((WORD(0), whole, TILE_ROWS), (whole, rows, 1)):
                    with cgutils.for_range_slice(b, start, end, WORD(height)) as (first, _):
                        tile = [b.add(first, WORD(i)) for i in range(height)]
                        inputs = [v.offset(b.add(x, offset), row, x_bytes) for row in tile]
                        outputs = [_outputs(v, v.offset(y, row, y_bytes)) for row in tile]
                        _add_group(v, weights, inputs, outputs)


def _groups(
    v: Vectors, kind: BlockType, w: Value, depth: Value, ahead: Value
) -> Iterator[tuple[list[list[Run]], Value]]:
    """Loop over a panel. Gives a group's runs for each vector, and its offset in a row."""
    block_bytes, groups = v.tile.columns * kind.size_bytes, kind.inputs // GROUP
    lines = range(block_bytes, 2 * block_bytes, LINE_BYTES)  # a block is not read in order
    with cgutils.for_range(v.b, depth) as block:
        address = v.offset(w, block.index, block_bytes)
        for group in range(groups):
            for line in lines[len(lines) * group // groups : len(lines) * (group + 1) // groups]:
                v.prefetch(v.offset(v.b.add(address, ahead), line))
            weights = [Block(v, kind, address, vector).runs(group) for vector in (0, 1)]
            if v.byte_dot_name == "vpdpbusd":
                weights = [[_unsigned(v, run) for run in runs] for runs in weights]
            yield weights, v.offset(WORD(group * GROUP_BYTES), block.index, groups * GROUP_BYTES)


def _add_group(
    v: Vectors, weights: list[list[Run]], inputs: list[Value], outputs: list[list[Value]]
) -> None:
    """Add one group's products to the sums at `outputs`, [row][vector]."""
    b, parts = v.b, len(weights[0])
    places = list(itertools.product(range(len(inputs)), (0, 1)))
    for part, runs in enumerate(zip(*weights, strict=True)):
        dots = {place: ByteDot(v, runs[0].bits) for place in places}
        steps = len(runs[0].codes)
        # Step by step across the tile, so that no instruction waits for the one before it.
        for step, (row, x) in itertools.product(range(steps), enumerate(inputs)):
            four_inputs = v.splat(v.offset(x, 4 * (part * steps + step)), v.ints)
            for vector, run in enumerate(runs):
                dots[row, vector].add(run.codes[step], four_inputs)
        for row, x in enumerate(inputs):
            scale = v.splat(v.offset(x, SCALE_AT), v.floats)
            row_sum = v.splat(
                v.offset(x, SUM_AT if parts == 1 else HALF_SUMS_AT + 4 * part), v.floats
            )
            for vector, run in enumerate(runs):
                total = b.load(outputs[row][vector], align=4)
                if run.offset is not None:
                    total = v.multiply_add(row_sum, run.offset, total)
                dot = b.sitofp(dots[row, vector].total(), v.floats)
                total = v.multiply_add(dot, b.fmul(run.scale, scale), total)
                b.store(total, outputs[row][vector], align=4)


def _add_product(v: Vectors, first: Value, second: Value, total: Value | None) -> Value:
    return v.b.fmul(first, second) if total is None else v.multiply_add(first, second, total)


def _unsigned(v: Vectors, run: Run) -> Run:
    """Add 128 to signed codes, and take it off again through the offset."""
    if run.bits < 8:
        return run
    codes = [v.b.xor(code, v.ints(0x80 * EACH_BYTE - (1 << 32))) for code in run.codes]
    return Run(codes, 8, run.scale, _add_product(v, run.scale, v.floats(-128.0), run.offset))


def _outputs(v: Vectors, row: Value) -> list[Value]:
    """Pointers to a row's two vectors."""
    return [v.b.inttoptr(v.offset(row, 4 * v.lanes * i), v.floats.as_pointer()) for i in (0, 1)]


def emit_widen(v: Vectors, kind: BlockType, args: Sequence[Value]) -> None:
    """Write a panel's weights as float32 [inputs, columns]."""
    (w, depth, y), b, columns = args, v.b, v.tile.columns
    with cgutils.for_range(b, depth) as block:
        address = v.offset(w, block.index, columns * kind.size_bytes)
        for vector in (0, 1):
            out = v.offset(
                v.offset(y, block.index, 4 * columns * kind.inputs), 4 * v.lanes * vector
            )
            for group in range(kind.inputs // GROUP):
                for run in Block(v, kind, address, vector).runs(group):
                    for code in run.codes:
                        for byte in range(4):
                            whole = b.sitofp(v.byte(code, byte), v.floats)
                            v.store(_add_product(v, whole, run.scale, run.offset), out)
                            out = v.offset(out, 4 * columns)


def _inlined(
    emit: Callable[[Vectors, BlockType, Sequence[Value]], None], tile: Tile, kind: BlockType
) -> Callable[..., None]:
    """A primitive that takes a tuple of ints."""

    def inlined(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = Vectors(builder, tile, cpu_features())
            emit(vectors, kind, cgutils.unpack_tuple(builder, args[0]))
            return context.get_dummy_value()

        return types.void(types.UniTuple(types.int64, len(arguments))), generate

    return primitive(inlined)


@functools.cache
def block_product_address(tile: Tile, kind: BlockType) -> Product:
    """The function behind `matrix.multiply`, for weights of this type. It cannot add to `y`."""
    run_panel, output_bytes = _inlined(emit_product, tile, kind), 4 * tile.columns

    def product(
        x: int, x_bytes: int, rows: int,
        w: int, w_bytes: int, panels: int, depth: int,
        y: int, y_bytes: int, _add: int, ahead: int,
    ) -> None:  # fmt: skip
        row = 0
        while row < rows:
            count = PASS_ROWS if rows - row > PASS_ROWS + PASS_ROWS // 2 else rows - row
            source, target = x + row * x_bytes, y + row * y_bytes
            for panel in range(panels):
                weights, out = w + panel * w_bytes, target + panel * output_bytes
                run_panel((source, x_bytes, count, weights, depth, out, y_bytes, ahead))
            row += count

    product.__qualname__ = f"product_{kind.name}_{tile.columns}"
    return Product(compiled(product, keeps_order=True).address)


@functools.cache
def block_widen_address(tile: Tile, kind: BlockType) -> Widen:
    run_panel = _inlined(emit_widen, tile, kind)

    def widen(w: int, depth: int, y: int) -> None:
        run_panel((w, depth, y))

    widen.__qualname__ = f"widen_{kind.name}_{tile.columns}"
    return Widen(compiled(widen, keeps_order=True).address)
