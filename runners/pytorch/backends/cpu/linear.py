"""Kernels for linear layers and embeddings, and for what adapters change in them."""

from typing import NamedTuple

from .matrix import NO_MATRIX, Matrix, multiply, panels_of
from .native import (
    NO_FLOATS,
    Buffer,
    Floats,
    Widen,
    Words,
    call,
    cell,
    copy,
    corner,
    f32,
    floats,
    helper,
    read,
    words,
)
from .records import Batch, BatchAddress, RowBlock, features_of, token_at

STREAM_AHEAD = 1024  # bytes to prefetch ahead of weights that are read just once
RANK_STEP = 1024  # the ranks that the scratch memory has room for; more are taken in turns


class Linear(NamedTuple):
    batch: BatchAddress
    x: Buffer
    weight: Matrix
    columns: int  # of a panel
    tile_rows: int
    bias: Floats  # padded like the output
    y: Buffer


@helper
def _add_to_rows(y: Buffer, rows: int, vector: int, width: int) -> None:
    for row in range(rows):
        out = floats(cell(y, row, 0))
        for i in range(width):
            out[i] += floats(vector)[i]


def linear(operands: int, first: int, last: int, _scratch: int) -> None:
    """An item is two panels for one block of rows."""
    op = read(Linear, operands, 0)
    w, per_block = op.weight, (op.weight.panels + 1) // 2
    for index in range(first // per_block, (last - 1) // per_block + 1):
        block = read(RowBlock, read(Batch, op.batch, 0).blocks, index)
        panel = 2 * max(0, first - index * per_block)
        panels = min(w.panels, 2 * (last - index * per_block)) - panel
        stored = block.expert * w.panels + panel
        x, y = corner(op.x, block.row, 0), corner(op.y, block.row, panel * op.columns)
        ahead = STREAM_AHEAD if block.rows <= op.tile_rows else w.panel_bytes
        multiply(x, block.rows, panels_of(w, stored, panels), y, 0, ahead)
        if op.bias:
            _add_to_rows(y, block.rows, op.bias + 4 * stored * op.columns, panels * op.columns)


class ModuleUpdate(NamedTuple):
    """What an adapter changes in one module: its `Patch`, packed. A part that it lacks is zero."""

    column: int = 0  # where the module's output starts, among those that share its input
    weight: Matrix = NO_MATRIX
    weight_rows: int = 0
    bias: Floats = NO_FLOATS  # goes with `weight`
    num_tokens: int = 0
    token_ids: Words = Words(0)
    token_rows: Floats = NO_FLOATS
    token_biases: Floats = NO_FLOATS
    a: Matrix = NO_MATRIX
    a_rows: Floats = NO_FLOATS  # in place of `a` for an embedding: [num_a_rows, rank]
    num_a_rows: int = 0
    b: Matrix = NO_MATRIX
    scale: Floats = NO_FLOATS  # also a norm's gains
    num_scales: int = 0
    shift: Floats = NO_FLOATS
    num_shifts: int = 0


@helper
def _scale_and_shift(update: ModuleUpdate, y: Buffer, rows: int) -> None:
    for row in range(rows):
        out = floats(cell(y, row, 0))
        for i in range(update.num_scales):
            out[i] *= floats(update.scale)[i]
    _add_to_rows(y, rows, update.shift, update.num_shifts)


class Adapt(NamedTuple):
    batch: BatchAddress
    x: Buffer
    inputs: int
    columns: int  # of a panel
    first_module: int
    modules: int  # that share this input
    y: Buffer


def adapt(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is one module for one adapter's rows. Scratch: a block of rows by RANK_STEP."""
    op = read(Adapt, operands, 0)
    for item in range(first, last):
        block = read(RowBlock, read(Batch, op.batch, 0).adapter_blocks, item // op.modules)
        update = read(ModuleUpdate, block.updates, op.first_module + item % op.modules)
        x, y, rows = corner(op.x, block.row, 0), corner(op.y, block.row, update.column), block.rows
        if update.weight_rows:
            multiply(x, rows, update.weight, y, 0, update.weight.panel_bytes)
            if update.bias:
                _add_to_rows(y, rows, update.bias, update.weight_rows)
        for token in range(update.num_tokens):
            weights = floats(update.token_rows + 4 * token * op.inputs)
            for row in range(rows):
                total, inputs = f32(0), floats(cell(x, row, 0))
                for i in range(op.inputs):
                    total += inputs[i] * weights[i]
                total += floats(update.token_biases)[token]
                floats(cell(y, row, 0))[words(update.token_ids)[token]] = total
        a, b = update.a, panels_of(update.b, block.expert * update.b.panels, update.b.panels)
        for done in range(0, b.depth, RANK_STEP):
            rank = min(RANK_STEP, b.depth - done)
            low = Buffer(scratch, 4 * ((rank + 31) // 32 * 32))
            panel = block.expert * a.panels + done // op.columns
            multiply(
                x, rows, panels_of(a, panel, (rank - 1) // op.columns + 1), low, 0, STREAM_AHEAD
            )
            steps = b.address + b.panel_bytes // b.depth * done
            up = Matrix(b.product, steps, b.panel_bytes, b.panels, rank)
            multiply(low, rows, up, y, 1, STREAM_AHEAD)
        _scale_and_shift(update, y, rows)


class Embed(NamedTuple):
    batch: BatchAddress
    table: Matrix  # a tied head's own weights
    widen: Widen
    width: int
    vocab_size: int
    image_id: int  # as `ops.Embed.image_id`; -1 for none
    columns: int  # of a panel
    module: int
    y: Buffer


@helper
def _look_up(op: Embed, table: Matrix, widen: int, token: int, target: int, scratch: int) -> None:
    one, widened = Buffer(scratch, 0), Buffer(scratch + 64, 0)
    panel = table.address + token // op.columns * table.panel_bytes
    if widen:
        call(widen, (panel, table.depth, widened.address))
    else:
        # Multiplying by one, with each step taken as a panel, widens any float.
        floats(one.address)[0] = 1
        steps = Matrix(table.product, panel, table.panel_bytes // table.depth, table.depth, 1)
        multiply(one, 1, steps, widened, 0, STREAM_AHEAD)
    column = floats(cell(widened, 0, token % op.columns))
    for i in range(op.width):
        floats(target)[i] = column[i * op.columns]


def embed(operands: int, first: int, last: int, scratch: int) -> None:
    """An item is a row. Scratch: a panel in float32, and a cache line."""
    op = read(Embed, operands, 0)
    width = op.width
    for row in range(first, last):
        token, y = token_at(op.batch, row), corner(op.y, row, 0)
        features = features_of(token)
        if features and op.image_id < 0:
            copy(features, y.address, width)
            continue
        token_id = op.image_id if features else token.id
        # A token that an adapter adds lies past the tables that it left as they were.
        _look_up(op, op.table, op.widen, min(token_id, op.vocab_size - 1), y.address, scratch)
        if not token.updates:
            continue
        update = read(ModuleUpdate, token.updates, op.module)
        if update.weight_rows:
            own = min(token_id, update.weight_rows - 1)
            _look_up(op, update.weight, 0, own, y.address, scratch)
        for index in range(update.num_tokens):
            if words(update.token_ids)[index] == token_id:
                copy(update.token_rows + 4 * index * width, y.address, width)
        if update.num_a_rows:
            low = update.a_rows + 4 * min(token_id, update.num_a_rows - 1) * update.b.depth
            multiply(Buffer(low, 0), 1, update.b, y, 1, STREAM_AHEAD)
        _scale_and_shift(update, y, 1)
