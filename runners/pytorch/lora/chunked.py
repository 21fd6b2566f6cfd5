"""Passes over a base model's weight, a few rows at a time, so that no copy of it is made."""

import math

import torch
from torch import Tensor

_CHUNK_WEIGHTS = 1 << 19


def is_equal(tensor: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the two are the same once both are in `dtype`."""
    if tensor.shape != weight.shape:
        return False
    ours, theirs = (x.split(_rows_per_chunk(x)) for x in torch.atleast_1d(tensor, weight))
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(x.to(dtype), y.to("cpu", dtype)) for x, y in pairs)


def merged_norms(weight: Tensor, a: Tensor, b: Tensor, *, is_flipped: bool) -> Tensor:
    """Return DoRA's norm of each row of W + B A, from |W|^2 + 2 (W A^T) . B + (B A A^T) . B.

    weight: [out, in], or [in, out] if it is flipped. a: [rank, in]. b: [out, rank].
    """
    squares = torch.zeros(len(b), dtype=torch.float64, device=b.device)  # |W|^2
    projected = torch.zeros_like(b, dtype=torch.float64)  # W A^T
    size = _rows_per_chunk(weight)
    scratch = b.new_empty(min(size, len(weight)), weight.shape[1])
    for start in range(0, len(weight), size):
        rows = slice(start, start + size)
        chunk = scratch[: len(weight[rows])].copy_(weight[rows])
        if is_flipped:
            projected += (a[:, rows] @ chunk).T
            squares += chunk.square_().sum(0)
        else:
            projected[rows] = chunk @ a.T
            squares[rows] = torch.linalg.vecdot(chunk, chunk)
    a, b = a.double(), b.double()
    squares += ((2 * projected + b @ (a @ a.T)) * b).sum(1)
    return squares.sqrt().float()


def _rows_per_chunk(tensor: Tensor) -> int:
    return max(1, _CHUNK_WEIGHTS // math.prod(tensor.shape[1:]))
