"""The hot loop for quantized weights.

It unpacks one group of a panel's codes into registers, and takes every row past them. Rows come as
8-bit codes with a scale for each group, so dot products are exact integers. Each row adds up its
groups in order, so its result does not depend on its neighbours, to the last bit.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from numba.core import cgutils

from ...checkpoints.blocks import GROUP, BlockType
from .block_types import EACH_BYTE, BlockReader, ScaledCodes
from .cache import compiled
from .native import WORD, Product, Widen
from .tile import inlined
from .vectors import LINE_BYTES, ByteDot, Tile, Value, Vectors

# A row's group is its codes, then these float32s: its scale, and sums of the values it stands for.
SCALE_AT, SUM_AT, HALF_SUMS_AT, GROUP_BYTES = GROUP, GROUP + 4, GROUP + 8, GROUP + 16
TILE_ROWS = 4
_MOST_VECTORS = 24  # in a group: twice eight of codes, two of scales and two of offsets
PASS_ROWS = 32  # taken through a run of panels at a time, so that they stay in the L2 cache


Group = list[list[ScaledCodes]]  # for each of a panel's two vectors of columns


def emit_product(v: Vectors, kind: BlockType, args: Sequence[Value]) -> None:
    """y = x @ w.T, for one panel of `depth` blocks."""
    with v.b.if_else(v.b.icmp_signed("==", args[2], WORD(1))) as (one_row, many_rows):
        with one_row:
            _emit_one_row(v, kind, args)
        with many_rows:
            _emit_many_rows(v, kind, args)


def _emit_one_row(v: Vectors, kind: BlockType, args: Sequence[Value]) -> None:
    """Multiply a single row, with its codes and sums in registers."""
    (x, _, _, w, depth, y, _, ahead), b = args, v.b
    sums = [cgutils.alloca_once_value(b, v.floats(None)) for _ in (0, 1)]
    with cgutils.for_range(b, depth) as block:
        inputs = v.offset(x, block.index, kind.inputs // GROUP * GROUP_BYTES)
        address = v.offset(w, block.index, v.tile.columns * kind.size_bytes)
        for index, group in enumerate(_unpack(v, kind, address)):
            _prefetch(v, kind, b.add(address, ahead), WORD(index))
            _add_group(v, group, [v.offset(inputs, index, GROUP_BYTES)], [sums])
    for total, target in zip(sums, _outputs(v, y), strict=True):
        b.store(b.load(total), target, align=4)


def _emit_many_rows(v: Vectors, kind: BlockType, args: Sequence[Value]) -> None:
    """Multiply several rows. Each block is unpacked once, onto the stack, for all of them."""
    (x, x_bytes, rows, w, depth, y, y_bytes, ahead), b = args, v.b
    num_groups, whole = kind.inputs // GROUP, b.sub(rows, b.urem(rows, WORD(TILE_ROWS)))
    with cgutils.for_range(b, rows) as row:
        for target in _outputs(v, v.offset(y, row.index, y_bytes)):
            b.store(v.floats(None), target, align=4)
    with cgutils.for_range(b, depth) as block:
        address = v.offset(w, block.index, v.tile.columns * kind.size_bytes)
        group_at = _stash(v, _unpack(v, kind, address), num_groups)
        with cgutils.for_range(b, WORD(num_groups)) as group:
            _prefetch(v, kind, b.add(address, ahead), group.index)
            place = v.offset(group.index, block.index, num_groups)
            for start, end, height in ((WORD(0), whole, TILE_ROWS), (whole, rows, 1)):
                with cgutils.for_range_slice(b, start, end, WORD(height)) as (first, _):
                    tile = [b.add(first, WORD(i)) for i in range(height)]
                    inputs = [v.offset(v.offset(x, place, GROUP_BYTES), i, x_bytes) for i in tile]
                    outputs = [_outputs(v, v.offset(y, i, y_bytes)) for i in tile]
                    _add_group(v, group_at(group.index), inputs, outputs)


def _unpack(v: Vectors, kind: BlockType, address: Value) -> Iterator[Group]:
    halves = [BlockReader(v, kind, address, vector) for vector in (0, 1)]
    for index in range(kind.inputs // GROUP):
        yield [[_unsigned_for_vnni(v, run) for run in half.runs(index)] for half in halves]


def _prefetch(v: Vectors, kind: BlockType, address: Value, group: Value) -> None:
    """Prefetch one group's share of the next block, as a block's bytes are not read in order."""
    block_bytes = v.tile.columns * kind.size_bytes
    share = block_bytes * GROUP // kind.inputs
    for line in range(0, share, LINE_BYTES):
        v.prefetch(v.offset(v.offset(address, block_bytes + line), group, share))


def _stash(v: Vectors, groups: Iterator[Group], count: int) -> Callable[[Value], Group]:
    """Store groups on the stack. Returns what finds one, with pointers in place of its vectors."""
    stack = cgutils.alloca_once(v.b, v.ints, size=count * _MOST_VECTORS)

    def find(index: Value) -> Group:
        places = itertools.count()

        def place(vector: Value) -> Value:
            slot = v.b.gep(stack, [v.offset(WORD(next(places)), index, _MOST_VECTORS)])
            return v.b.bitcast(slot, vector.type.as_pointer())

        return [[run.map(place) for run in runs] for runs in group]

    for index, group in enumerate(groups):
        assert sum(len(run.vectors) for runs in group for run in runs) <= _MOST_VECTORS
        for runs in zip(
            *map(itertools.chain.from_iterable, (group, find(WORD(index)))), strict=True
        ):
            for vector, pointer in zip(*(run.vectors for run in runs), strict=True):
                v.b.store(vector, pointer)
    return find


def _add_group(v: Vectors, group: Group, inputs: list[Value], outputs: list[list[Value]]) -> None:
    """Add one group's products to the sums at `outputs`, which is [row][vector]."""
    b, is_halved = v.b, len(group[0]) > 1

    def get(vector: Value) -> Value:
        return b.load(vector) if vector.type.is_pointer else vector

    for part, runs in enumerate(zip(*group, strict=True)):
        dots = [[ByteDot(v, run.bits) for run in runs] for _ in inputs]
        steps = len(runs[0].codes)
        # Step by step across the tile, so that no instruction waits for the one before it.
        for step in range(steps):
            codes = [get(run.codes[step]) for run in runs]
            for x, row_dots in zip(inputs, dots, strict=True):
                four_inputs = v.splat(v.offset(x, 4 * (part * steps + step)), v.ints)
                for dot, code in zip(row_dots, codes, strict=True):
                    dot.add(code, four_inputs)
        sum_at = HALF_SUMS_AT + 4 * part if is_halved else SUM_AT
        for x, row_dots, sums in zip(inputs, dots, outputs, strict=True):
            scale, row_sum = (v.splat(v.offset(x, at), v.floats) for at in (SCALE_AT, sum_at))
            for run, dot, target in zip(runs, row_dots, sums, strict=True):
                total = b.load(target, align=4)
                if run.offset is not None:
                    total = v.multiply_add(row_sum, get(run.offset), total)
                whole, factor = b.sitofp(dot.total(), v.floats), b.fmul(get(run.scale), scale)
                b.store(v.multiply_add(whole, factor, total), target, align=4)


def _add_product(v: Vectors, first: Value, second: Value, total: Value | None) -> Value:
    return v.b.fmul(first, second) if total is None else v.multiply_add(first, second, total)


def _unsigned_for_vnni(v: Vectors, run: ScaledCodes) -> ScaledCodes:
    """VNNI takes no signed codes. Add 128 to them, and take it off again through the offset."""
    if run.bits < 8 or v.byte_dot_name != "vpdpbusd":
        return run
    codes = [v.b.xor(code, v.ints(0x80 * EACH_BYTE - (1 << 32))) for code in run.codes]
    return ScaledCodes(
        codes, 8, run.scale, _add_product(v, run.scale, v.floats(-128.0), run.offset)
    )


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
                for run in BlockReader(v, kind, address, vector).runs(group):
                    for code in run.codes:
                        for byte in range(4):
                            whole = b.sitofp(v.byte(code, byte), v.floats)
                            v.store(_add_product(v, whole, run.scale, run.offset), out)
                            out = v.offset(out, 4 * columns)


@functools.cache
def block_product_address(tile: Tile, kind: BlockType) -> Product:
    """The function behind `matrix.multiply`, for weights of this type. It cannot add to `y`."""
    run_panel, output_bytes = inlined(emit_product, tile, kind), 4 * tile.columns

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
    run_panel = inlined(emit_widen, tile, kind)

    def widen(w: int, depth: int, y: int) -> None:
        run_panel((w, depth, y))

    widen.__qualname__ = f"widen_{kind.name}_{tile.columns}"
    return Widen(compiled(widen, keeps_order=True).address)
