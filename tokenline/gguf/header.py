"""Reads what a GGUF file says of itself, and trusts none of its counts.

The `gguf` package's reader makes an array for each token, which takes it many seconds.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# Each is many times what any real model needs.
_MAX_HEADER_BYTES = 256 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 22
_MAX_DIMENSIONS = 4

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


class GgufError(Exception):
    """Why a GGUF cannot be served, as the end of a sentence."""


class StoredTensor(NamedTuple):
    """Where a tensor is, and in which form."""

    path: Path
    start: int  # in bytes
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order

    @property
    def size_bytes(self) -> int:
        numbers, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // numbers * size

    def floats(self) -> list[float]:
        """The values of a small tensor in float32."""
        if self.kind != GGMLQuantizationType.F32 or self.size_bytes > _MAX_ITEMS:
            raise GgufError("its rope factors are not a short list in float32")
        values = np.fromfile(self.path, "<f4", math.prod(self.shape), offset=self.start)
        return [float(value) for value in values]


class Header(NamedTuple):
    """A file's metadata and its table of tensors."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    """Raises `GgufError` unless the file holds all that its header promises."""
    with path.open("rb") as file:
        _check_start(path, file.read(24))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).read()


def _check_start(path: Path, start: bytes) -> None:
    if not start:
        raise GgufError(f"{path.name} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise GgufError(f"{path.name} is a Git LFS pointer; `git lfs pull` fetches the file")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise GgufError(f"{path.name} is in GGML's format, which came before GGUF")
    if start[:4] != b"GGUF":
        raise GgufError(f"{path.name} is not a GGUF file; for another format, name its folder")


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(b"GGUF")
        self._end = min(len(data), _MAX_HEADER_BYTES)

    def read(self) -> Header:
        version = self._number("I")
        if version and not version & 0xFFFF:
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
        base = self._at + -self._at % alignment
        tensors = {name: each._replace(start=base + each.start) for name, each in listed}
        if len(tensors) < len(listed):
            raise self._damaged("two of its tensors have one name")
        end = 0
        for each in sorted(tensors.values(), key=lambda each: each.start):
            if each.start < end:
                raise self._damaged("its tensors overlap")
            end = each.start + each.size_bytes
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
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            number = self._number(self._format(kind))
            # The shortest decimal that rounds to it, which is what the model's config had.
            return float(str(np.float32(number))) if kind == _FLOAT32 else number
        kind, count = self._number("I"), self._count("items in a list", _MAX_ITEMS)
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        layout = struct.Struct(f"<{count}{self._format(kind)}")
        return list(layout.unpack(self._take(layout.size)))

    def _format(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the type {kind}")
        return _NUMBERS[kind]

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
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            if self._at > _MAX_HEADER_BYTES:
                raise self._damaged(f"it claims a header of {self._at:,} bytes or more")
            raise GgufError(f"{self._path.name} is cut short: it ends inside its header")
        return self._data[start : self._at]

    def _damaged(self, how: str) -> GgufError:
        return GgufError(f"{self._path.name} is damaged: {how}")
