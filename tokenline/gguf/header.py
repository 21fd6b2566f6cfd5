"""Parses the header of a GGUF file, and checks every count and offset in it.

The `gguf` package's reader makes an array for each token, which takes it many seconds.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

# Each is many times what any real model needs.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22
_MAX_DIMENSIONS = 4

_STRUCT_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


class GgufError(Exception):
    """Why a GGUF cannot be served, as the end of a sentence."""


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file, with its GGML type and its shape."""

    path: Path
    start: int  # in bytes
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order

    @property
    def size_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_weights * block_bytes

    def floats(self) -> list[float]:
        """Read a small float32 tensor, such as the factors of a RoPE."""
        if self.kind != GGMLQuantizationType.F32 or self.size_bytes > _MAX_ITEMS:
            raise GgufError("its rope factors are not a short list in float32")
        values = np.fromfile(self.path, "<f4", math.prod(self.shape), offset=self.start)
        return [float(value) for value in values]


class Header(NamedTuple):
    """A file's metadata and its table of tensors."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    """Parse a header. Raise `GgufError` unless the file holds all that the header promises."""
    with path.open("rb") as file:
        _check_magic(path, file.read(24))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _HeaderParser(path, data).read()


def _check_magic(path: Path, start: bytes) -> None:
    if not start:
        raise GgufError(f"{path.name} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise GgufError(f"{path.name} is a Git LFS pointer; `git lfs pull` fetches the file")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise GgufError(f"{path.name} is in GGML's format, which came before GGUF")
    if start[:4] != b"GGUF":
        raise GgufError(f"{path.name} is not a GGUF file; for another format, name its folder")


class _HeaderParser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(b"GGUF")
        self._end = min(len(data), _MAX_HEADER_BYTES)

    def read(self) -> Header:
        version = self._number("I")
        if version and not version & 0xFFFF:  # a small number with its bytes swapped
            raise GgufError(f"{self._path.name} is for big-endian machines")
        if version not in (2, 3):
            raise GgufError(f"{self._path.name} is of GGUF version {version}, not 2 or 3")
        num_tensors = self._count("tensors", _MAX_ENTRIES)
        num_keys = self._count("keys", _MAX_ENTRIES)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        listed = [self._tensor() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        data_start = math.ceil(self._position / alignment) * alignment
        tensors = {name: info._replace(start=data_start + info.start) for name, info in listed}
        if len(tensors) < len(listed):
            raise self._damaged("two of its tensors have one name")
        end = 0
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.start):
            if tensor.start < end:
                raise self._damaged("its tensors overlap")
            end = tensor.start + tensor.size_bytes
        if end > len(self._data):
            raise GgufError(
                f"{self._path.name} is cut short: it has {len(self._data):,} of {end:,} bytes"
            )
        return Header(metadata, tensors)

    def _tensor(self) -> tuple[str, StoredTensor]:
        name, dimensions = self._string(), self._number("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        code, start = self._number("I"), self._number("Q")
        if code not in GGML_QUANT_SIZES:
            raise GgufError(f"it has tensors of type {code}, which the gguf package does not know")
        kind = GGMLQuantizationType(code)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"a tensor in {kind.name} has the shape {shape}")
        return name, StoredTensor(self._path, start, kind, shape)

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            number = self._number(self._format(kind))
            # The shortest decimal that rounds to it, which is what the model's config had.
            return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number
        kind, count = self._number("I"), self._count("items in a list", _MAX_ITEMS)
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        layout = struct.Struct(f"<{count}{self._format(kind)}")
        return list(layout.unpack(self._take(layout.size)))

    def _format(self, kind: int) -> str:
        if kind not in _STRUCT_FORMATS:
            raise self._damaged(f"a value has the type {kind}")
        return _STRUCT_FORMATS[kind]

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}")
        return count

    def _number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self._take(struct.calcsize(form)))[0]

    def _string(self) -> str:
        return self._take(_LENGTH.unpack(self._take(8))[0]).decode(errors="replace")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            if self._position > _MAX_HEADER_BYTES:
                raise self._damaged(f"it claims a header of {self._position:,} bytes or more")
            raise GgufError(f"{self._path.name} is cut short: it ends inside its header")
        return self._data[start : self._position]

    def _damaged(self, how: str) -> GgufError:
        return GgufError(f"{self._path.name} is damaged: {how}")
