"""What the tiles are written with: vectors in LLVM IR, and each CPU's dot products."""

from collections.abc import Collection
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from .native import WORD

I8, I16, I32, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
LINE_BYTES = 64
Value = Any  # of llvmlite's IR, which has no annotations

# LLVM's names for x86 instructions, by the lanes of a vector.
_X86 = {
    "pmaddubsw": {
        4: "llvm.x86.ssse3.pmadd.ub.sw.128",
        8: "llvm.x86.avx2.pmadd.ub.sw",
        16: "llvm.x86.avx512.pmaddubs.w.512",
    },
    "pmaddwd": {
        4: "llvm.x86.sse2.pmadd.wd",
        8: "llvm.x86.avx2.pmadd.wd",
        16: "llvm.x86.avx512.pmaddw.d.512",
    },
    "psignb": {4: "llvm.x86.ssse3.psign.b.128", 8: "llvm.x86.avx2.psign.b"},
}


class Tile(NamedTuple):
    """The block of sums that fits a CPU's registers."""

    lanes: int  # floats in a vector
    rows: int

    @property
    def columns(self) -> int:
        return 2 * self.lanes


AVX512, AVX2, PORTABLE = Tile(16, 8), Tile(8, 6), Tile(4, 4)
TILE_NAMES = {AVX512: "AVX-512", AVX2: "AVX2", PORTABLE: "portable"}


def best_tile(features: Collection[str]) -> Tile:
    if "avx512bw" in features:
        return AVX512
    return AVX2 if "avx2" in features and "fma" in features else PORTABLE


def byte_dot_name(tile: Tile, features: Collection[str]) -> str | None:
    """The best instruction for dot products of bytes. One that the CPU lacks would abort."""
    choices = {
        AVX512: {"avx512vnni": "vpdpbusd", "avx512bw": "vpmaddubsw"},
        AVX2: {"avxvnni": "vpdpbusd", "avx2": "vpmaddubsw"},
        PORTABLE: {"dotprod": "sdot", "ssse3": "vpmaddubsw"},
    }[tile]
    return next((name for feature, name in choices.items() if feature in features), None)


def has_bfloat16_dot(tile: Tile, features: Collection[str]) -> bool:
    return tile == AVX512 and "avx512bf16" in features


class Vectors:
    """Writes IR for one CPU. It uses only what `features` names, and plain IR for the rest."""

    def __init__(self, builder: Any, tile: Tile, features: Collection[str]) -> None:
        self.b, self.tile, self.features = builder, tile, features
        lanes = self.lanes = tile.lanes
        self.floats, self.ints = ir.VectorType(FLOAT, lanes), ir.VectorType(I32, lanes)
        self.halves = ir.VectorType(I16, lanes)  # a 16-bit number for each lane
        self.shorts, self.bytes = ir.VectorType(I16, 2 * lanes), ir.VectorType(I8, 4 * lanes)
        self.byte_dot_name = byte_dot_name(tile, features)

    def offset(self, address: Value, count: Value | int, size: Value | int = 1) -> Value:
        count, size = (WORD(x) if type(x) is int else x for x in (count, size))
        return self.b.add(address, self.b.mul(count, size))

    def load(self, address: Value, kind: Any) -> Value:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=2)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=2)

    def splat(self, address: Value, kind: Any) -> Value:
        """The 32 bits at an address, in every lane."""
        return self.repeat(self.load(address, kind.element))

    def repeat(self, value: Value) -> Value:
        """One number, in every lane."""
        first = self.b.insert_element(ir.VectorType(value.type, self.lanes)(None), value, I32(0))
        return self.b.shuffle_vector(first, first, self.ints(None))

    def prefetch(self, address: Value) -> None:
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def call(self, name: str, result: Any, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def pinned(self, value: Value) -> Value:
        """The same value, computed by now. Left alone, LLVM reorders a tile's sums and spills."""
        register = "w" if "neon" in self.features else "v"
        kind = ir.FunctionType(value.type, [value.type])
        return self.b.asm(kind, "", f"={register},0", [value], side_effect=True)

    def multiply_add(self, first: Value, second: Value, total: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, first, second, total)

    def short_dot(self, first: Value, second: Value) -> Value:
        """The sum of the products of each lane's pair of int16. Only x86 has it."""
        pairs = (self.b.bitcast(vector, self.shorts) for vector in (first, second))
        return self.call(_X86["pmaddwd"][self.lanes], self.ints, *pairs)

    def from_float16(self, bits: Value) -> Value:
        b = self.b
        if "f16c" in self.features or "neon" in self.features:
            return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes)), self.floats)
        # LLVM would call a library that may be absent. Move the fields, then mend the exponent.
        moved = b.and_(b.shl(b.sext(bits, self.ints), self.ints(13)), self.ints(~0x70000000))
        return b.fmul(b.bitcast(moved, self.floats), self.floats(2.0**112))

    def from_bfloat16(self, pairs: Value, half: int) -> Value:
        """The first or the second bfloat16 of each lane."""
        b = self.b
        bits = b.and_(pairs, self.ints(-1 << 16)) if half else b.shl(pairs, self.ints(16))
        return b.bitcast(bits, self.floats)

    def bfloat16_dot(self, first: Value, second: Value, total: Value) -> Value:
        """Add the products of each lane's pairs of bfloat16."""
        if has_bfloat16_dot(self.tile, self.features):
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return self.call(name, self.floats, total, first, second)
        for half in (1, 0):
            factors = self.from_bfloat16(first, half), self.from_bfloat16(second, half)
            total = self.multiply_add(*factors, total)
        return total

    def byte(self, words: Value, index: int) -> Value:
        """One signed byte of each lane."""
        return self.b.ashr(self.b.shl(words, self.ints(24 - 8 * index)), self.ints(24))


class ByteDot:
    """For each lane, a running sum of its four bytes of codes times four signed bytes of inputs.

    Codes of fewer than 8 bits are unsigned. 8-bit codes are signed, but for `vpdpbusd`.
    """

    def __init__(self, vectors: Vectors, bits: int) -> None:
        self._v, self._bits, self._total = vectors, bits, vectors.ints(None)
        # As many pairs of products as cannot overflow are added in 16 bits, which is cheaper.
        self._pairs, self._num_pairs, self._most_pairs = vectors.shorts(None), 0, 128 >> bits

    def add(self, codes: Value, inputs: Value) -> None:
        v, b = self._v, self._v.b
        as_bytes = b.bitcast(codes, v.bytes), b.bitcast(inputs, v.bytes)
        if v.byte_dot_name == "vpdpbusd":
            name = f"llvm.x86.avx512.vpdpbusd.{32 * v.lanes}"
            self._total = v.pinned(v.call(name, v.ints, self._total, codes, inputs))
        elif v.byte_dot_name == "sdot":
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            self._total = v.pinned(v.call(name, v.ints, self._total, *as_bytes))
        elif v.byte_dot_name == "vpmaddubsw":
            self._add_pairs(*(self._move_sign(*as_bytes) if self._bits == 8 else as_bytes))
        else:
            for byte in range(4):
                self._total = b.add(self._total, b.mul(v.byte(codes, byte), v.byte(inputs, byte)))

    def total(self) -> Value:
        if self._num_pairs:
            v = self._v
            wide = v.call(_X86["pmaddwd"][v.lanes], v.ints, self._pairs, v.shorts(1))
            self._total = v.pinned(v.b.add(self._total, wide))
            self._pairs, self._num_pairs = v.shorts(None), 0
        return self._total

    def _add_pairs(self, codes: Value, inputs: Value) -> None:
        v = self._v
        pairs = v.call(_X86["pmaddubsw"][v.lanes], v.shorts, codes, inputs)
        self._pairs, self._num_pairs = v.pinned(v.b.add(self._pairs, pairs)), self._num_pairs + 1
        if self._num_pairs >= self._most_pairs:
            self.total()

    def _move_sign(self, codes: Value, inputs: Value) -> tuple[Value, Value]:
        """The same products, with no negative code."""
        v, b = self._v, self._v.b
        is_negative = b.icmp_signed("<", codes, v.bytes(None))
        sizes = b.select(is_negative, b.neg(codes), codes)
        if v.lanes in _X86["psignb"]:
            return sizes, v.call(_X86["psignb"][v.lanes], v.bytes, inputs, codes)
        return sizes, b.select(is_negative, b.neg(inputs), inputs)
