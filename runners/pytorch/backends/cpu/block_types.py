"""Reads each type of quantized block into registers.

A panel keeps its columns' blocks as they were stored, but interleaved: word 0 of every column,
then word 1, and so on. So one load gives each lane four neighbouring codes of its own column.
A block whose size is no whole number of words has its one lone float16 moved to the end.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ...checkpoints.blocks import AFFINE_TYPES, GROUP, BlockType
from .vectors import Value, Vectors

EACH_BYTE = 0x01010101


class ScaledCodes(NamedTuple):
    """Neighbouring weights that are `scale * code + offset`: a whole group, or half of one."""

    codes: list[Value]  # four to a lane
    bits: int  # 8-bit codes are signed, and all others are not
    scale: Value
    offset: Value | None = None

    @property
    def vectors(self) -> list[Value]:
        return [*self.codes, self.scale, *([] if self.offset is None else [self.offset])]

    def map(self, change: Callable[[Value], Value]) -> "ScaledCodes":
        offset = None if self.offset is None else change(self.offset)
        return ScaledCodes(
            [change(code) for code in self.codes], self.bits, change(self.scale), offset
        )


def lone_float16_at(kind: BlockType) -> int | None:
    """The byte offset of the float16 that keeps a block from being whole words, if it has one."""
    if kind.size_bytes % 4 == 0:
        return None
    return kind.size_bytes - 2 if kind.name == "Q6_K" else 0


class BlockReader:
    """One block, of one of a panel's two vectors of columns."""

    def __init__(self, vectors: Vectors, kind: BlockType, address: Value, vector: int) -> None:
        self.v, self.b, self.kind = vectors, vectors.b, kind
        self._address, self._vector = address, vector
        # All of a block's groups share these, so they are widened once.
        self.lone_float16 = functools.cache(self._lone_float16)
        self.float16s = functools.cache(self._float16s)

    def runs(self, group: int) -> list[ScaledCodes]:
        """The weights of one group of inputs."""
        return _READERS[self.kind.name](self, group)

    def word(self, index: int) -> Value:
        place = 4 * self.v.lanes * (2 * index + self._vector)
        return self.v.load(self.v.offset(self._address, place), self.v.ints)

    def _lone_float16(self) -> Value:
        place = 2 * self.v.lanes * (self.kind.size_bytes - 2 + self._vector)
        bits = self.v.load(self.v.offset(self._address, place), self.v.halves)
        return self.v.from_float16(bits)

    def _float16s(self, word: int) -> tuple[Value, Value]:
        low, high = self.word(word), self.b.lshr(self.word(word), self.v.ints(16))
        first, second = (self.v.from_float16(self.b.trunc(x, self.v.halves)) for x in (low, high))
        return first, second

    def bits(self, word: int, shift: int, mask: int, to: int = 0) -> Value:
        """The `mask` bits at `shift` in a word, moved to the bit `to`."""
        move = self.b.lshr if shift > to else self.b.shl
        moved = move(self.word(word), self.v.ints(abs(shift - to)))
        return self.b.and_(moved, self.v.ints(mask << to))

    def nibbles(self, first_word: int) -> list[Value]:
        """A group in four words: the low halves of their bytes, then the high ones."""
        places = ((first_word + i, shift) for shift in (0, 4) for i in range(4))
        return [self.bits(word, shift, 15 * EACH_BYTE) for word, shift in places]

    def times(self, scale: Value, factor: Value | float) -> Value:
        if isinstance(factor, float):
            return self.b.fmul(scale, self.v.floats(factor))
        return self.b.fmul(scale, self.b.sitofp(factor, self.v.floats))


def _q4_0(block: BlockReader, _: int) -> list[ScaledCodes]:
    scale = block.lone_float16()
    return [ScaledCodes(block.nibbles(0), 4, scale, block.times(scale, -8.0))]


def _q4_1(block: BlockReader, _: int) -> list[ScaledCodes]:
    return [ScaledCodes(block.nibbles(1), 4, *block.float16s(0))]


def _five_bits(block: BlockReader, high_word: int) -> list[Value]:
    """One word holds each code's fifth bit. A product spreads four of them over four bytes."""
    b, ints, codes = block.b, block.v.ints, []
    for step, low in enumerate(block.nibbles(high_word + 1)):
        spread = b.mul(block.bits(high_word, 4 * step, 15), ints(0x204081 << 4))
        codes.append(b.or_(low, b.and_(spread, ints(16 * EACH_BYTE))))
    return codes


def _q5_0(block: BlockReader, _: int) -> list[ScaledCodes]:
    scale = block.lone_float16()
    return [ScaledCodes(_five_bits(block, 0), 5, scale, block.times(scale, -16.0))]


def _q5_1(block: BlockReader, _: int) -> list[ScaledCodes]:
    return [ScaledCodes(_five_bits(block, 1), 5, *block.float16s(0))]


def _q8_0(block: BlockReader, _: int) -> list[ScaledCodes]:
    return [ScaledCodes([block.word(step) for step in range(8)], 8, block.lone_float16())]


def _k_scale_and_offset(block: BlockReader, group: int) -> tuple[Value, Value]:
    """Q4_K and Q5_K have two float16s, then a 6-bit factor of each for each of eight groups."""
    shift, factors = 8 * (group % 4), []
    for which in (0, 1):
        if group < 4:
            factors.append(block.bits(1 + which, shift, 63))
        else:
            low = block.bits(3, shift + 4 * which, 15)
            factors.append(block.b.or_(low, block.bits(1 + which, shift + 6, 3, to=4)))
    scale, minimum = map(block.times, block.float16s(0), factors)
    return scale, block.b.fneg(minimum)


def _k_nibbles(block: BlockReader, first_word: int, group: int) -> list[Value]:
    """Two groups share eight words."""
    words = range(first_word + group // 2 * 8, first_word + group // 2 * 8 + 8)
    return [block.bits(word, group % 2 * 4, 15 * EACH_BYTE) for word in words]


def _q4_k(block: BlockReader, group: int) -> list[ScaledCodes]:
    return [ScaledCodes(_k_nibbles(block, 4, group), 4, *_k_scale_and_offset(block, group))]


def _q5_k(block: BlockReader, group: int) -> list[ScaledCodes]:
    codes = [
        block.b.or_(low, block.bits(4 + step, group, EACH_BYTE, to=4))
        for step, low in enumerate(_k_nibbles(block, 12, group))
    ]
    return [ScaledCodes(codes, 5, *_k_scale_and_offset(block, group))]


def _q6_k(block: BlockReader, group: int) -> list[ScaledCodes]:
    """32 words of low nibbles, 16 of high pairs of bits, then a signed factor for 16 weights."""
    half, quarter = divmod(group, 4)
    codes = [
        block.b.or_(
            block.bits(16 * half + quarter % 2 * 8 + step, quarter // 2 * 4, 15 * EACH_BYTE),
            block.bits(32 + 8 * half + step, 2 * quarter, 3 * EACH_BYTE, to=4),
        )
        for step in range(8)
    ]
    runs = []
    for part in (0, 1):
        word, byte = divmod(2 * group + part, 4)
        scale = block.times(block.lone_float16(), block.v.byte(block.word(48 + word), byte))
        runs.append(
            ScaledCodes(codes[4 * part : 4 * part + 4], 6, scale, block.times(scale, -32.0))
        )
    return runs


def _affine(block: BlockReader, group: int) -> list[ScaledCodes]:
    scale, offset = (block.b.bitcast(block.word(i), block.v.floats) for i in (0, 1))
    if block.kind.size_bytes < block.kind.inputs:
        return [ScaledCodes(block.nibbles(2 + 4 * group), 4, scale, offset)]
    codes = [block.word(2 + GROUP // 4 * group + step) for step in range(8)]
    return [ScaledCodes(codes, 8, scale, offset)]


_READERS: dict[str, Callable[[BlockReader, int], list[ScaledCodes]]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    **{kind.name: _affine for kind in AFFINE_TYPES.values()},
}
