"""Tiles, packing and the linear kernels, against plain PyTorch on odd sizes.

Every tile shape runs on any CPU, as LLVM splits vectors that are too wide for it.
"""

import os
import platform
import re
import subprocess
import sys

import pytest
import torch

from runners.pytorch.backends.cpu.arena import Arena
from runners.pytorch.backends.cpu.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    exact_format,
    pack_small,
)
from runners.pytorch.backends.cpu.linear import Adapt, Linear, Update, adapt, linear
from runners.pytorch.backends.cpu.native import address_of, to_words
from runners.pytorch.backends.cpu.rowwise import Convert, quantize
from runners.pytorch.backends.cpu.tile import AVX2, AVX512, best_tile

from .kit import buffer, noise, run, span_of, tables_of

FORMATS = {form.layout.value: form for form in (FLOAT32, FLOAT16, BFLOAT16, INT8)}


def multiply(x, weight, tile, form, bias=None):
    """The kernel's output, after a check that it wrote nothing around it."""
    arena, (rows, inputs), outputs = Arena(), x.shape, len(weight)
    matrix, tables = form.pack([weight], tile, arena), tables_of(span_of([0] * rows))
    padded = matrix.panels * tile.columns
    y = torch.full((rows + 1, padded + 1), 7.0)
    if form is INT8:
        whole = torch.full((rows, inputs // 2 + 2), torch.nan)
        run(quantize, Convert(buffer(x), buffer(whole), inputs), rows)
        x = whole
    shift = 0 if bias is None else arena.vector(torch.cat([bias, torch.zeros(padded - outputs)]))
    sizes = tile.columns, tile.rows
    operands = Linear(tables.all_rows.batch, buffer(x), matrix, *sizes, shift, buffer(y))
    run(linear, operands, -(-rows // 96) * ((matrix.panels + 1) // 2))
    assert (y[-1] == 7).all() and (y[:, -1] == 7).all()
    return y[:rows, :outputs]


def check_every_height(tile, form):
    weight = noise(75, 37)
    weight[0, :3] = torch.tensor([2e-7, -3e-6, 0])  # subnormal in float16
    is_int8 = form is INT8
    weight = form.rounded(weight)
    x = noise(203, 37, seed=1)
    whole = multiply(x, weight, tile, form)
    torch.testing.assert_close(whole, x @ weight.float().T, atol=2e-3 if is_int8 else 2e-5, rtol=0)
    for rows in range(1, 2 * tile.rows + 2):
        assert torch.equal(multiply(x[-rows:], weight, tile, form), whole[-rows:])
    if not is_int8:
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
from runners.pytorch.backends.cpu.tile import PORTABLE, best_tile
from {__name__} import FORMATS, check_every_height
assert best_tile() == PORTABLE
for form in FORMATS.values():
    check_every_height(PORTABLE, form)
"""
    run_python(script, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM compiles only for this host")
def test_the_avx512_tiles_compile_to_whole_registers(tmp_path):
    """Nothing is run, so any x86 CPU will do."""
    script = """
from runners.pytorch.backends.cpu import cache, tile
made = []
tile.compiled = lambda *args, **options: made.append(cache.compiled(*args, **options)) or made[-1]
tile.product_address(tile.best_tile(), tile.Layout.INT8)
print(made[0]._library.get_asm_str())
"""
    target = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512bw"}
    assert re.search(r"vpmaddwd.*zmm", run_python(script, NUMBA_CACHE_DIR=str(tmp_path), **target))


def test_a_bias_is_added():
    x, weight, bias = noise(7, 5), noise(101, 5), noise(101)
    torch.testing.assert_close(multiply(x, weight, best_tile(), FLOAT32, bias), x @ weight.T + bias)


def test_int8_sums_do_not_overflow_when_every_term_is_at_its_largest():
    x, weight = torch.ones(2, 20_001), torch.ones(3, 20_001)
    x[1] = 0
    y = multiply(x, weight, best_tile(), INT8)
    torch.testing.assert_close(y, x @ weight.T, atol=0, rtol=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_float32_weights_are_narrowed_only_without_loss(dtype):
    parts = [noise(3, 9).bfloat16().float().round(), noise(5, 9).to(getattr(torch, dtype)).float()]
    assert exact_format(parts) is FORMATS[dtype]


def test_each_row_gets_its_own_adapters_update():
    tile, arena = best_tile(), Arena()
    loras = {
        name: (noise(rank, 21), noise(45, rank) / rank) for name, rank in (("a", 3), ("b", 1059))
    }
    updates = {}
    for name, lora in loras.items():
        a, b = (pack_small(half.T.numpy(), tile, arena) for half in lora)
        updates[name] = to_words(Update(), Update(column=32, a=a, b=b))
    spans = [span_of([0] * rows, adapter=name) for name, rows in ((None, 2), ("a", 99), ("b", 1))]
    order = sorted(updates, key=lambda name: address_of(updates[name]))
    tables = tables_of(*spans, adapters={name: address_of(updates[name]) for name in order})
    x, y = noise(102, 21), noise(102, 96, seed=1)
    expected, row = y.clone(), 2
    for name in order:
        (a, b), rows = loras[name], 99 if name == "a" else 1
        expected[row : row + rows, 32:77] += x[row : row + rows] @ a.T @ b.T
        row += rows
    run(adapt, Adapt(tables.all_rows.batch, buffer(x), 21, tile.columns, 0, 2, buffer(y)), 3 * 2)
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-5)
