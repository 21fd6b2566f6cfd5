"""The softmax of one row of scores. It is written in vectors, because rows are often short."""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from ...pytorch.backends.cpu.native import WORD, primitive
from ...pytorch.backends.cpu.vectors import AVX512, FLOAT, I32, Value, Vectors

LANES = AVX512.lanes  # LLVM splits such a vector for a CPU with narrower ones
MASKED = -1e30
LOWEST_POWER = -80.0  # of two; anything less could make a denormal number, which is slow


@primitive
def exponentiate(_: Any, address: Any, length: Any, scale: Any) -> Any:
    """Turn scores into the numerators of the softmax of `scale` times them, and return their sum.

    The row is overwritten up to a multiple of `LANES`.
    """

    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        row, length, scale = args
        v = Vectors(b, AVX512, ())
        num_vectors = b.udiv(b.add(length, WORD(LANES - 1)), WORD(LANES))

        def scores_at(index: Value) -> Value:
            left = b.trunc(b.sub(length, b.mul(index, WORD(LANES))), I32)
            is_inside = b.icmp_signed("<", v.ints(list(range(LANES))), v.repeat(left))
            scores = v.load(v.offset(row, index, 4 * LANES), v.floats)
            return b.select(is_inside, scores, v.floats(MASKED))

        tops = cgutils.alloca_once_value(b, v.floats(MASKED))
        with cgutils.for_range(b, num_vectors) as loop:
            b.store(_larger(v, scores_at(loop.index), b.load(tops)), tops)
        top = _across_lanes(v, b.load(tops), lambda *pair: _larger(v, *pair))

        factor = v.repeat(b.fmul(scale, FLOAT(math.log2(math.e))))
        totals = cgutils.alloca_once_value(b, v.floats(None))
        with cgutils.for_range(b, num_vectors) as loop:
            weights = _two_to(v, b.fmul(b.fsub(scores_at(loop.index), top), factor))
            v.store(weights, v.offset(row, loop.index, 4 * LANES))
            b.store(b.fadd(b.load(totals), weights), totals)
        return b.extract_element(_across_lanes(v, b.load(totals), b.fadd), I32(0))

    return types.float32(types.int64, types.int64, types.float32), generate


def _two_to(v: Vectors, power: Value) -> Value:
    """For a power of at most 0: a Taylor series for its fraction, with the rest in the exponent."""
    b = v.b
    power = _larger(v, v.floats(LOWEST_POWER), power)
    whole = b.fptosi(b.fsub(power, v.floats(0.5)), v.ints)
    fraction = b.fsub(power, b.sitofp(whole, v.floats))
    series, *terms = (v.floats(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
    for term in terms:
        series = v.multiply_add(series, fraction, term)
    exponent = b.shl(whole, v.ints(23))
    return b.bitcast(b.add(b.bitcast(series, v.ints), exponent), v.floats)


def _larger(v: Vectors, first: Value, second: Value) -> Value:
    return v.b.select(v.b.fcmp_ordered(">", first, second), first, second)


def _across_lanes(v: Vectors, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    distance = LANES
    while distance := distance // 2:
        partners = v.ints([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, v.b.shuffle_vector(vector, vector, partners))
    return vector
