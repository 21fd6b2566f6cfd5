"""Kernels that turn rows of float32 into the form that a weight's product takes."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...checkpoints.blocks import GROUP
from .block_tile import GROUP_BYTES, HALF_SUMS_AT, SCALE_AT, SUM_AT
from .native import (
    WORD,
    Buffer,
    Words,
    bfloat16_bits,
    cell,
    floats,
    primitive,
    read,
    shorts,
    words,
)
from .threads import Kernel
from .vectors import FLOAT, I8, I32, Value

_HALF = GROUP // 2
_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits for a fraction


class Convert(NamedTuple):
    x: Buffer
    y: Buffer
    width: int


@primitive
def _round_group(_: Any, source: Any, target: Any) -> Any:
    """Round one group to 8 bits. It is in IR, as numba does not vectorise loops this short."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        def at(address: Value, offset: int, kind: Any) -> Value:
            return b.inttoptr(b.add(address, WORD(offset)), kind.as_pointer())

        def reduce(name: str, vector: Value) -> Value:
            kind, name = ir.FunctionType(I32, [vector.type]), f"llvm.vector.reduce.{name}"
            return b.call(cgutils.get_or_insert_function(b.module, kind, name), [vector])

        group, ints = ir.VectorType(FLOAT, GROUP), ir.VectorType(I32, GROUP)
        x = b.load(at(args[0], 0, group), align=4)
        # With no sign, floats are in the order of their bits.
        sizes = b.and_(b.bitcast(x, ints), ints(0x7FFFFFFF))
        largest = b.fadd(b.bitcast(reduce("smax.v32i32", sizes), FLOAT), FLOAT(1e-30))
        scale = b.fdiv(largest, FLOAT(127))
        inverse = b.insert_element(group(None), b.fdiv(FLOAT(127), largest), I32(0))
        scaled = b.fmul(x, b.shuffle_vector(inverse, inverse, ints(None)))
        rounded = b.bitcast(b.fadd(scaled, group(_ROUNDER)), ints)
        codes = b.sub(rounded, b.bitcast(group(_ROUNDER), ints))
        code_bytes = ir.VectorType(I8, GROUP)
        b.store(b.trunc(codes, code_bytes), at(args[1], 0, code_bytes), align=4)

        halves = (ir.VectorType(I32, _HALF)(list(range(i, i + _HALF))) for i in (0, _HALF))
        low, high = (reduce("add.v16i32", b.shuffle_vector(codes, codes, x)) for x in halves)
        b.store(scale, at(args[1], SCALE_AT, FLOAT))
        for place, total in {
            SUM_AT: b.add(low, high),
            HALF_SUMS_AT: low,
            HALF_SUMS_AT + 4: high,
        }.items():
            b.store(b.fmul(b.sitofp(total, FLOAT), scale), at(args[1], place, FLOAT))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


def to_int8(operands: int, first: int, last: int, _scratch: int) -> None:
    """Round rows to 8 bits. Each group has its own scale, so an outlier hurts only its group."""
    op = read(Convert, operands, 0)
    for row in range(first, last):
        for group in range(op.width // GROUP):
            _round_group(cell(op.x, row, group * GROUP), cell(op.y, row, group * GROUP_BYTES // 4))


def to_bfloat16(operands: int, first: int, last: int, _scratch: int) -> None:
    """Round rows to bfloat16, and pad an odd width with a zero."""
    op = read(Convert, operands, 0)
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), shorts(cell(op.y, row, 0))
        y[op.width - 1 | 1] = 0
        for i in range(op.width):
            y[i] = bfloat16_bits(x[i])


class Reorder(NamedTuple):
    x: Buffer
    order: Words
    width: int
    y: Buffer


def reorder(operands: int, first: int, last: int, _scratch: int) -> None:
    """Permute each row, for a weight whose columns are stored in another order."""
    op = read(Reorder, operands, 0)
    for row in range(first, last):
        x, y = floats(cell(op.x, row, 0)), floats(cell(op.y, row, 0))
        for i in range(op.width):
            y[i] = x[words(op.order)[i]]


class ActivationFormat(NamedTuple):
    """What a product takes its rows in, where that is not float32."""

    convert: Kernel  # its operands are a `Convert`
    inputs: int  # the numbers in one group
    size_bytes: int  # of one group

    def cells(self, width: int) -> int:
        return -(-width // self.inputs) * self.size_bytes // 4


INT8_ROWS = ActivationFormat(to_int8, GROUP, GROUP_BYTES)
BFLOAT16_ROWS = ActivationFormat(to_bfloat16, 2, 4)
