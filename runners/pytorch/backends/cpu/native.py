"""What kernels are written with: raw addresses, records and calls through function pointers.

Nothing here checks a bound or keeps memory alive; whoever hands out an address does both.
A record is a NamedTuple of ints, floats and other records, laid out as 8-byte words.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NewType, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Record = tuple[Any, ...]

# A kernel sees each of these as an int. The names keep one from being passed for another.
Floats = NewType("Floats", int)  # the address of float32s
Words = NewType("Words", int)  # the address of int64s
Count = NewType("Count", int)  # the address of a number that changes from step to step
Product = NewType("Product", int)  # the address of the function that multiplies by a matrix
Widen = NewType("Widen", int)  # the address of the function that gives a panel in float32
NO_FLOATS = Floats(0)

# Sums may be reordered so that they vectorise; the order depends only on the loop's length.
OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "nnan"},
}
WORD = ir.IntType(64)
f32 = np.float32


def helper(function: F) -> F:
    """Make a function callable from kernels, and from nowhere else."""
    options = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, njit(forceinline=True, **options)(function))


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A function written in LLVM IR: `typer` returns its signature and its code generator."""
    return cast(Callable[..., Any], intrinsic(typer))


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def to_words(*records: Record) -> NDArray[np.int64]:
    """Lay records out as `read` expects them."""

    def words(value: Any) -> Iterator[int]:
        if isinstance(value, tuple):
            kinds = type(value).__annotations__.values()
            for kind, field in zip(kinds, value, strict=True):
                yield from words(float(field) if kind is float else field)
        else:
            yield struct.unpack("q", struct.pack("d", value))[0] if type(value) is float else value

    return np.array([word for record in records for word in words(record)], np.int64)


def _numba_type(kind: type) -> Any:
    if kind is float:
        return types.float64
    if kind in (int, bool) or isinstance(kind, NewType):
        return types.int64
    fields = [_numba_type(field) for field in kind.__annotations__.values()]
    return types.BaseTuple.from_types(fields, kind)


@primitive
def read(_: Any, kind: Any, address: Any, index: Any) -> Any:
    """The record at `index` of a table."""
    record = _numba_type(kind.instance_class)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        table = builder.inttoptr(args[1], context.get_value_type(record).as_pointer())
        return builder.load(builder.gep(table, [args[2]]))

    return record(kind, types.int64, types.int64), generate


def _pointer_to(element: Any) -> Callable[..., Any]:
    def pointer(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return primitive(pointer)


floats, shorts, words = map(_pointer_to, (types.float32, types.int16, types.int64))


@primitive
def write(_: Any, address: Any, index: Any, record: Any) -> Any:
    """Set the record at `index` of a table."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        table = builder.inttoptr(args[0], args[2].type.as_pointer())
        builder.store(args[2], builder.gep(table, [args[1]]))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, record), generate


@primitive
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the compiled function at an address with a tuple of ints."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [WORD] * len(values))
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@primitive
def larger(_: Any, first: Any, second: Any) -> Any:
    """The larger of two float32s. Unlike `max`, it lets the loop around it vectorise."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 2)
        maximum = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(maximum, args, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


class Buffer(NamedTuple):
    """Rows of 4-byte cells."""

    address: int
    row_bytes: int

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Buffer":
        return cls(address_of(array), array.strides[0])

    def from_column(self, column: int) -> "Buffer":
        return Buffer(self.address + 4 * column, self.row_bytes)


@helper
def cell(buffer: Buffer, row: int, column: int) -> int:
    return buffer.address + row * buffer.row_bytes + 4 * column


@helper
def corner(buffer: Buffer, row: int, column: int) -> Buffer:
    """The part of a buffer that starts at a cell."""
    return Buffer(cell(buffer, row, column), buffer.row_bytes)


@helper
def copy(source: int, target: int, count: int) -> None:
    for i in range(count):
        floats(target)[i] = floats(source)[i]


@helper
def bfloat16_bits(x: np.float32) -> np.int32:
    """The bits of the nearest bfloat16. A tie goes to the even one."""
    bits = f32(x).view(np.int32)
    return np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@helper
def exp_negative(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, in a form that vectorises. It gives 0 long before any denormal."""
    power = larger(x, f32(-60)) * f32(1.4426950408889634)
    whole = np.int32(power - f32(0.5))
    r = (power - f32(whole)) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    two_to_whole = np.int32((whole + 127) << 23).view(np.float32)
    return series * two_to_whole if x > f32(-60) else f32(0)


@helper
def sigmoid(x: np.float32) -> np.float32:
    small = exp_negative(-abs(x))
    return (small if x < 0 else f32(1)) / (f32(1) + small)
