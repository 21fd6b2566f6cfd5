"""Runs single kernels on PyTorch tensors."""

import numpy as np
import torch

from runners.pytorch.backends.cpu.activations import Convert
from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.cache import cpu_features
from runners.pytorch.backends.cpu.linear import Linear, linear
from runners.pytorch.backends.cpu.native import Buffer, address_of
from runners.pytorch.backends.cpu.records import BLOCK_ROWS
from runners.pytorch.backends.cpu.span_checks import Limits
from runners.pytorch.backends.cpu.tables import Tables, Variant
from runners.pytorch.backends.cpu.threads import Call, Phase, Plan, ThreadPool
from runners.pytorch.backends.cpu.vectors import best_tile
from runners.pytorch.checkpoints.blocks import GGUF_TYPES, Quantized
from runners.pytorch.model import PAGE_TOKENS, CacheSpec, Span

TILE = best_tile(cpu_features())
ONE = np.ones(1, np.int64)
ROOMY = Limits(context_length=1 << 20, num_pages=1 << 20, num_window_pages=1 << 20, num_states=9)


def run(kernel, operands, items, threads=3):
    pool = ThreadPool(threads, 1 << 20)
    pool.run(Plan([Phase([Call(kernel, operands)], address_of(ONE), items)]))
    pool.close()


def buffer(tensor):
    return Buffer.of(tensor.numpy())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def span_of(ids, start=0, adapter=None):
    return Span(0, ids, start, range((start + len(ids)) // PAGE_TOKENS + 1), len(ids), adapter)


def tables_of(*spans, adapters=None, fan_out=1, **cache):
    tables = Tables(CacheSpec(**{"page_bytes": 1, **cache}), fan_out)
    updates = {None: 0, **(adapters or {})}
    tables.fill(spans, ROOMY, {name: Variant(1 << 20, at) for name, at in updates.items()})
    return tables


def multiply(x, weight, tile, form, bias=None):
    """The linear kernel's output, after a check that it wrote nothing around it."""
    arena, rows, outputs = Arena(), len(x), len(weight)
    matrix, tables = form.pack([weight], tile, arena), tables_of(span_of([0] * rows))
    padded = matrix.panels * tile.columns
    x, y = converted(x, form), torch.full((rows + 1, padded + 1), 7.0)
    shift = 0 if bias is None else arena.vector(torch.cat([bias, torch.zeros(padded - outputs)]))
    sizes = tile.columns, tile.rows
    operands = Linear(tables.all_rows.batch, buffer(x), matrix, *sizes, shift, buffer(y))
    run(linear, operands, -(-rows // BLOCK_ROWS) * ((matrix.panels + 1) // 2))
    assert (y[-1] == 7).all() and (y[:, -1] == 7).all()
    return y[:rows, :outputs]


def converted(x, form):
    if form.activations is None:
        return x
    y = torch.full((len(x), form.activations.cells(x.shape[1])), torch.nan)
    run(form.activations.convert, Convert(buffer(x), buffer(y), x.shape[1]), len(x))
    return y


def random_blocks(kind, outputs=75, inputs=512):
    """Any bits are valid codes. Only the floats have to be of a sane size."""
    generator = torch.Generator().manual_seed(kind.size_bytes)
    shape = outputs, inputs // kind.inputs, kind.size_bytes
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    if kind.name in GGUF_TYPES:
        places = {"Q4_0": [0], "Q5_0": [0], "Q8_0": [0], "Q6_K": [208]}.get(kind.name, [0, 2])
        scales = [(noise(*shape[:2], 1, seed=place) / 100).half() for place in places]
    else:
        places, scales = [0, 4], [noise(*shape[:2], 1, seed=seed).half().float() for seed in (0, 1)]
    for place, scale in zip(places, scales, strict=True):
        blocks[..., place : place + scale.itemsize] = scale.view(torch.uint8)
    return Quantized(kind, blocks.flatten(1))


def exact_in_8_bits(rows, inputs):
    """Rows that rounding leaves as they are: each group is whole numbers times a power of two."""
    groups = (noise(rows, inputs // 32, 32, seed=1) * 70).round().clamp(-127, 127)
    groups[..., 5] = -127
    groups[0] = 127  # the largest sums that there can be
    return (groups * 2 ** noise(rows, inputs // 32, 1).round()).flatten(1)


def assert_is_product(actual, x, weight):
    x, weight = x.double(), weight.float().double()
    assert ((actual - x @ weight.T).abs() <= 2e-6 * (x.abs() @ weight.abs().T)).all()
