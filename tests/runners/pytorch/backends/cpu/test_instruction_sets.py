"""The tiles for each kind of CPU, compiled for that CPU whatever this one is.

Those that this CPU can run are run here, and ARM's under qemu-user. The rest must compile to the
instruction that they are meant for.
"""

import ctypes
import platform
import subprocess
from typing import NamedTuple

import pytest
import torch
from llvmlite import binding as llvm
from llvmlite import ir

from runners.pytorch.backends.cpu.block_tile import emit_product
from runners.pytorch.backends.cpu.cache import cpu_features
from runners.pytorch.backends.cpu.formats import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    FloatFormat,
    block_format,
)
from runners.pytorch.backends.cpu.native import WORD
from runners.pytorch.backends.cpu.tile import emit_tile
from runners.pytorch.backends.cpu.vectors import AVX2, AVX512, Vectors, best_tile

from .kit import assert_is_product, converted, exact_in_8_bits, noise, random_blocks
from .test_blocks import KINDS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
ROWS, INPUTS = 3, 512
EVERY_BLOCK = [block_format(kind) for kind in KINDS.values()]
EACH_WIDTH = [block_format(KINDS[name]) for name in ("Q4_0", "Q5_1", "Q6_K", "Q8_0")]


class Cpu(NamedTuple):
    triple: str
    features: frozenset[str]
    instruction: str

    def machine(self):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        features = ",".join(f"+{feature}" for feature in self.features)
        return llvm.Target.from_triple(self.triple).create_target_machine(features=features)


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512bw"}
CPUS = {
    "ssse3": Cpu(X86, frozenset({"ssse3"}), "pmaddubsw"),
    "avx2": Cpu(X86, _AVX2, "vpmaddubsw"),
    "avx-vnni": Cpu(X86, _AVX2 | {"avxvnni"}, "vpdpbusd"),
    "avx512": Cpu(X86, _AVX512, "vpmaddubsw"),
    "avx512-vnni": Cpu(X86, _AVX512 | {"avx512vnni"}, "vpdpbusd"),
}
AVX512_BF16 = Cpu(X86, _AVX512 | {"avx512bf16"}, "vdpbf16ps")
NEON, DOTPROD = frozenset({"neon"}), frozenset({"neon", "dotprod"})


def module_of(cpu, form, tile, vectors=Vectors):
    """Its one function is `void product(x, w, y)`, for ROWS rows and one panel."""
    module = ir.Module()
    module.triple = cpu.triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * 3), "product")
    builder, (x, w, y) = ir.IRBuilder(function.append_basic_block()), function.args
    v, y_bytes, zero = vectors(builder, tile, cpu.features), WORD(4 * tile.columns), WORD(0)
    cells = form.activations.cells(INPUTS) if form.activations else INPUTS
    if isinstance(form, FloatFormat):
        arguments = x, WORD(4 * cells), w, zero, WORD(cells), y, y_bytes, zero, zero, zero
        emit_tile(v, form.layout, ROWS, 1, arguments)
    else:
        depth = WORD(INPUTS // form.kind.inputs)
        emit_product(v, form.kind, (x, WORD(4 * cells), WORD(ROWS), w, depth, y, y_bytes, zero))
    builder.ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def check(form, tile, run):
    """`run` takes the bytes of x and w, and gives those of y."""
    x, weight = exact_in_8_bits(ROWS, INPUTS), noise(tile.columns, INPUTS)
    is_float = isinstance(form, FloatFormat)
    weight = weight.to(form.dtype) if is_float else random_blocks(form.kind, tile.columns)
    _, panel_bytes = form.panel_size(INPUTS, tile)
    panel = torch.zeros(1, panel_bytes, dtype=torch.uint8)
    form.fill(panel, (weight if is_float else weight.blocks)[None])
    y = run(converted(x, form).numpy().tobytes(), panel.numpy().tobytes())
    assert_is_product(torch.frombuffer(bytearray(y), dtype=torch.float32).view(ROWS, -1), x, weight)


def check_here(cpu, form, tile, vectors=Vectors):
    engine = llvm.create_mcjit_compiler(module_of(cpu, form, tile, vectors), cpu.machine())
    engine.finalize_object()
    product = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 3)(engine.get_function_address("product"))

    def run(x, w):
        product(x, w, y := ctypes.create_string_buffer(4 * ROWS * tile.columns))
        return y.raw

    check(form, tile, run)


on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it runs x86 code"
)


@on_x86_linux
@pytest.mark.parametrize("cpu", CPUS.values(), ids=CPUS)
def test_each_x86_instruction_set_compiles_and_is_right_where_it_runs(cpu):
    tile = best_tile(cpu.features)
    for form in EACH_WIDTH:
        code = cpu.machine().emit_assembly(module_of(cpu, form, tile))
        register = {4: "xmm", 8: "ymm", 16: "zmm"}[tile.lanes]
        assert any(cpu.instruction in line and register in line for line in code.splitlines())
        if cpu.features <= cpu_features():
            check_here(cpu, form, tile)


@on_x86_linux
def test_bfloat16_dot_products_compile_and_are_right_with_or_without_the_instruction():
    code = AVX512_BF16.machine().emit_assembly(module_of(AVX512_BF16, BFLOAT16_PAIRS, AVX512))
    assert AVX512_BF16.instruction in code
    can_run = AVX512_BF16.features <= cpu_features()
    check_here(AVX512_BF16 if can_run else CPUS["ssse3"], BFLOAT16_PAIRS, AVX512)


class EmulatedVnni(Vectors):
    """Takes VNNI's way through the tile, with the instruction spelled out as Intel defines it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.byte_dot_name = "vpdpbusd"

    def call(self, name, result, *args):
        if "vpdpbusd" not in name:
            return super().call(name, result, *args)
        (total, unsigned, signed), b = args, self.b
        for i in range(4):
            total = b.add(
                total, b.mul(b.and_(self.byte(unsigned, i), self.ints(255)), self.byte(signed, i))
            )
        return total


@on_x86_linux
@pytest.mark.skipif(not cpu_features() >= _AVX2, reason="it would take minutes to compile")
@pytest.mark.parametrize("name", ["Q4_0", "affine8x32"])
def test_the_vnni_tile_is_right_when_its_instruction_is_emulated(name):
    check_here(CPUS["avx2"], block_format(KINDS[name]), AVX2, EmulatedVnni)


DRIVER = """
#include <stdio.h>
void product(char *x, char *w, char *y);
static char x[1 << 16], w[1 << 16], y[Y_BYTES];
int main(int count, char **paths) {
    fread(x, 1, sizeof x, fopen(paths[1], "rb"));
    fread(w, 1, sizeof w, fopen(paths[2], "rb"));
    product(x, w, y);
    return fwrite(y, 1, sizeof y, stdout) != sizeof y;
}
"""


@pytest.mark.arm
@pytest.mark.parametrize("form", [*EVERY_BLOCK, FLOAT32, FLOAT16, BFLOAT16], ids=lambda x: x.name)
@pytest.mark.parametrize(("features", "core"), [(NEON, "cortex-a53"), (DOTPROD, "neoverse-n1")])
def test_the_arm_tiles_are_right_under_qemu(tmp_path, form, features, core):
    cpu, tile = Cpu(ARM, features, "sdot"), best_tile(features)
    has_sdot = cpu.instruction in cpu.machine().emit_assembly(module_of(cpu, form, tile))
    assert has_sdot == (features == DOTPROD and form in EVERY_BLOCK)
    (tmp_path / "tile.o").write_bytes(cpu.machine().emit_object(module_of(cpu, form, tile)))
    (tmp_path / "main.c").write_text(DRIVER)
    link = ["aarch64-linux-gnu-gcc", "-static", f"-DY_BYTES={4 * ROWS * tile.columns}"]
    subprocess.run([*link, "main.c", "tile.o"], cwd=tmp_path, check=True)

    def run(x, w):
        (tmp_path / "x").write_bytes(x)
        (tmp_path / "w").write_bytes(w)
        command = ["qemu-aarch64", "-cpu", core, "a.out", "x", "w"]
        return subprocess.check_output(command, cwd=tmp_path)

    check(form, tile, run)
