"""The interface of a reader of weight files, and helpers for weights that may be quantized."""

import abc
import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..ops import NotCoveredError
from .blocks import Quantized

Weight = Tensor | Quantized

GGUF_INDEX = "gguf.index.json"
FLOATS = ("BF16", "F16", "F32")
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_CHUNK_WEIGHTS = 1 << 20  # converted at a time, which bounds the temporary copies


class TensorFiles(abc.ABC):
    """Reads the tensors of one file format by name. Each is memory-mapped only while in use."""

    headers: Mapping[str, tuple[str, tuple[int, ...]]]  # dtype and shape; quantized is "F32"
    is_gguf = False

    @abc.abstractmethod
    def __getitem__(self, name: str) -> Weight: ...

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def has(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> bool:
        return any(self.headers.get(name) == (dtype, shape) for dtype in dtypes)

    def require(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> None:
        if not self.has(name, shape, dtypes):
            raise self.refusal(f"it has no {name} of the shape {shape}")

    def tensor(self, name: str) -> Tensor:
        return as_tensor(self[name])

    def expert(self, name: str, index: int) -> Weight:
        """Return one expert's part of a stack."""
        return self.tensor(name)[index]

    def refusal(self, reason: str) -> Exception:
        """Return the error for files that do not fit a graph."""
        return NotCoveredError(reason)


def map_bytes(path: Path, start: int, size: int) -> Tensor:
    """Map part of a file as uint8 [size]. The mapping ends when the tensor is freed."""
    skipped = start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapped = mmap.mmap(
            file.fileno(), size + skipped, access=mmap.ACCESS_COPY, offset=start - skipped
        )
    return torch.frombuffer(mapped, dtype=torch.uint8, offset=skipped)


def row_slices(rows: int, width: int) -> list[slice]:
    """Cut a matrix into chunks that are small enough to convert to float32 at once."""
    step = max(1, _CHUNK_WEIGHTS // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def copy_rows(target: Tensor, weight: Weight) -> Tensor:
    """Fill `target` with the values of `weight`, with no temporary of its size."""
    if isinstance(weight, Tensor):
        return target.copy_(weight)
    for rows in row_slices(*weight.shape):
        target[rows] = weight[rows].float()
    return target


def as_tensor(weight: Weight) -> Tensor:
    """Return a tensor as it is, and a quantized weight in float32."""
    return weight if isinstance(weight, Tensor) else copy_rows(torch.empty(weight.shape), weight)


def join_rows(parts: Sequence[Weight]) -> Weight:
    """Concatenate matrices by rows. They stay quantized if all have the same format."""
    first = parts[0]
    if len(parts) == 1:
        return first
    alike = [
        part.blocks
        for part in parts
        if isinstance(part, Quantized) and _has_same_format(part, first)
    ]
    if isinstance(first, Quantized) and len(alike) == len(parts):
        return Quantized(first.kind, torch.cat(alike), first.input_order)
    return torch.cat([as_tensor(part) for part in parts])


def is_same(first: Weight, second: Weight) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return _has_same_format(first, second) and torch.equal(first.blocks, second.blocks)
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)


def _has_same_format(first: Quantized, second: Weight) -> bool:
    if not isinstance(second, Quantized) or first.kind != second.kind:
        return False
    if first.input_order is None or second.input_order is None:
        return first.input_order is second.input_order
    return torch.equal(first.input_order, second.input_order)
