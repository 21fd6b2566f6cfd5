"""Kernels for linear layers and their LoRA updates."""

from typing import NamedTuple

from .matrix import Matrix, multiply
from .native import Buffer, cell, corner, floats, read
from .tables import AdapterRows, Batch

STREAM_AHEAD = 1024  # bytes to prefetch ahead of weights that are read just once
MAX_RANK = 1024  # what the scratch memory has room for


class Linear(NamedTuple):
    batch: int
    x: Buffer
    weight: Matrix
    columns: int  # of a panel
    tile_rows: int
    bias: int  # padded like the output; 0 for none
    y: Buffer
    add: int


def linear(operands: int, first: int, last: int, _scratch: int) -> None:
    """An item is two panels for one block of rows."""
    op = read(Linear, operands, 0)
    batch, w = read(Batch, op.batch, 0), op.weight
    per_block = (w.panels + 1) // 2
    for block in range(first // per_block, (last - 1) // per_block + 1):
        row = block * batch.block_rows
        rows = min(batch.block_rows, batch.num_rows - row)
        panel = 2 * max(0, first - block * per_block)
        panels = min(w.panels, 2 * (last - block * per_block)) - panel
        part = Matrix(w.product, w.address + panel * w.panel_bytes, w.panel_bytes, panels, w.depth)
        y = corner(op.y, row, panel * op.columns)
        ahead = STREAM_AHEAD if rows <= op.tile_rows else w.panel_bytes
        multiply(corner(op.x, row, 0), rows, part, y, op.add, ahead)
        if op.bias:
            bias = floats(op.bias + 4 * panel * op.columns)
            for r in range(rows):
                out = floats(cell(y, r, 0))
                for i in range(panels * op.columns):
                    out[i] += bias[i]


class Update(NamedTuple):
    """An entry of an adapter's table: one module's LoRA. Without one, `a` has no panels."""

    a: Matrix
    b: Matrix
    column: int  # where the module's output starts in its fused layer


class Adapt(NamedTuple):
    batch: int
    x: Buffer
    first_module: int
    modules: int  # that share this input
    y: Buffer


def adapt(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is one module for one adapter's rows. Scratch: a block of rows by the rank."""
    op = read(Adapt, operands, 0)
    for item in range(first, last):
        run = read(AdapterRows, read(Batch, op.batch, 0).adapter_rows, item // op.modules)
        update = read(Update, run.updates, op.first_module + item % op.modules)
        if update.a.panels:
            low = Buffer(scratch, 4 * ((update.b.depth + 31) // 32 * 32))
            multiply(corner(op.x, run.row, 0), run.rows, update.a, low, 0, STREAM_AHEAD)
            y = corner(op.y, run.row, update.column)
            multiply(low, run.rows, update.b, y, 1, STREAM_AHEAD)
