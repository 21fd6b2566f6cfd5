"""Tiles, packing and the linear kernels, against plain PyTorch on odd sizes.

Every tile shape runs on any CPU, as LLVM splits vectors that are too wide for it.
"""

import os
import subprocess
import sys

import pytest
import torch

from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.formats import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    exact_format,
    pack_small,
)
from runners.pytorch.backends.cpu.linear import Adapt, ModuleUpdate, adapt
from runners.pytorch.backends.cpu.native import address_of, to_words
from runners.pytorch.backends.cpu.vectors import AVX2, AVX512

from .kit import TILE, assert_is_product, buffer, multiply, noise, run, span_of, tables_of

FORMATS = {form.layout.value: form for form in (FLOAT32, FLOAT16, BFLOAT16)}


def check_every_height(tile, form):
    weight = noise(75, 37)
    weight[0, :3] = torch.tensor([2e-7, -3e-6, 0])  # subnormal in float16
    weight = weight.to(form.dtype)
    x = noise(203, 37, seed=1)
    whole = multiply(x, weight, tile, form)
    torch.testing.assert_close(whole, x @ weight.float().T, atol=2e-5, rtol=0)
    for rows in range(1, 2 * tile.rows + 2):
        assert torch.equal(multiply(x[-rows:], weight, tile, form), whole[-rows:])
    assert torch.equal(multiply(torch.eye(37), weight, tile, form), weight.float().T)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("tile", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_a_row_gets_pytorchs_product_and_the_same_bits_in_any_batch(tile, form):
    check_every_height(tile, form)


def run_python(script, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_the_portable_tile_runs_on_a_generic_cpu():
    script = f"""
from runners.pytorch.backends.cpu.vectors import PORTABLE
from {__name__} import FORMATS, TILE, check_every_height
assert TILE == PORTABLE
for form in FORMATS.values():
    check_every_height(PORTABLE, form)
"""
    run_python(script, NUMBA_CPU_NAME="generic")


def test_a_bias_is_added():
    x, weight, bias = noise(7, 5), noise(101, 5), noise(101)
    torch.testing.assert_close(multiply(x, weight, TILE, FLOAT32, bias), x @ weight.T + bias)


def test_bfloat16_pairs_round_the_rows_and_nothing_else():
    x, weight = noise(9, 37), noise(75, 37).bfloat16()
    y = multiply(x, weight, TILE, BFLOAT16_PAIRS)
    assert_is_product(y, x.bfloat16(), weight)
    assert torch.equal(multiply(x[-1:], weight, TILE, BFLOAT16_PAIRS), y[-1:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_float32_weights_are_narrowed_only_without_loss(dtype):
    parts = [noise(3, 9).bfloat16().float().round(), noise(5, 9).to(getattr(torch, dtype)).float()]
    assert exact_format(parts) is FORMATS[dtype]


@pytest.mark.parametrize("may_round", [False, True])
def test_each_row_gets_its_own_adapters_update(may_round):
    tile, arena = TILE, Arena()
    loras = {
        name: (noise(rank, 21), noise(45, rank) / rank) for name, rank in (("a", 3), ("b", 1059))
    }
    updates = {}
    for name, lora in loras.items():
        a, b = (pack_small(half.T.numpy(), tile, arena, may_round) for half in lora)
        updates[name] = to_words(ModuleUpdate(), ModuleUpdate(column=32, a=a, b=b))
    spans = [span_of([0] * rows, adapter=name) for name, rows in ((None, 2), ("a", 99), ("b", 1))]
    order = sorted(updates, key=lambda name: address_of(updates[name]))
    tables = tables_of(*spans, adapters={name: address_of(updates[name]) for name in order})
    x, y = noise(102, 21), noise(102, 96, seed=1)
    expected, row = y.clone(), 2
    for name in order:
        (a, b), rows = loras[name], 99 if name == "a" else 1
        if may_round:
            a, b = a.bfloat16().float(), b.bfloat16().float()
        expected[row : row + rows, 32:77] += x[row : row + rows] @ a.T @ b.T
        row += rows
    run(adapt, Adapt(tables.all_rows.batch, buffer(x), 21, tile.columns, 0, 2, buffer(y)), 3 * 2)
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-5)
