"""The tensors of a GGUF, by the index that `tokenline.gguf` wrote beside its parts."""

import collections
import json
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from tokenline.errors import StartupError, first_line

from .blocks import GGUF_TYPES, Quantized
from .files import DTYPES, FLOATS, GGUF_INDEX, TensorFiles, Weight, map_bytes, row_slices

_VERSION = 1
_LOOKUP_TYPES: dict[str, Any] = {"IQ4_NL": gguf.quants.IQ4_NL, "MXFP4": gguf.quants.MXFP4}

logger = logging.getLogger("tokenline")

# (start, a, b, size): from `start` on, runs of `size` are stored as grids of [a, b], and
# transformers has each grid as [b, a].
Transposition = tuple[int, int, int, int]


class _Entry(NamedTuple):
    """One tensor in the index."""

    file: str
    start: int  # in bytes
    type: str
    shape: list[int]
    rows: Transposition | None = None
    columns: Transposition | None = None
    values: str | None = None  # what the converter made of each: "plus_one" or "negative_exp"

    def size_bytes(self, shape: list[int]) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return math.prod(shape) // block_weights * block_bytes


class GgufFiles(TensorFiles):
    """Gives each tensor as transformers has it. The types that have kernels stay in blocks."""

    is_gguf = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._entries = _read_index(folder)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.refusal(first_line(error)) from None
        self.headers = {name: ("F32", tuple(entry.shape)) for name, entry in self._entries.items()}
        kinds = collections.Counter(entry.type for entry in self._entries.values())
        if others := sorted(kinds.keys() - {*FLOATS, *GGUF_TYPES}):
            if unread := [kind for kind in others if not _is_readable(kind)]:
                raise self.refusal(f"it has tensors in {unread[0]}, which cannot be widened")
            counts = (
                f"{kinds[x]} from {x} to {'Q8_0' if x in _LOOKUP_TYPES else 'F16'}" for x in others
            )
            logger.info("Tensors with no kernel are widened: %s.", ", ".join(counts))

    def __getitem__(self, name: str) -> Weight:
        entry = self._entries[name]
        weight = self._read(entry, entry.start, entry.shape)
        if entry.rows:
            weight = weight[_order(entry.rows, len(weight))]
        if entry.columns:
            order = _order(entry.columns, entry.shape[1])
            if isinstance(weight, Quantized):
                return Quantized(weight.kind, weight.blocks, order.argsort())
            weight = weight[:, order]
        if entry.values == "plus_one":
            return weight.float() - 1
        if entry.values == "negative_exp":
            return (-weight.float()).log()
        return weight

    def expert(self, name: str, index: int) -> Weight:
        entry = self._entries[name]
        shape = entry.shape[1:]
        return self._read(entry, entry.start + index * entry.size_bytes(shape), shape)

    def refusal(self, reason: str) -> Exception:
        """Return an error that fails the start, since the fallback cannot load a GGUF."""
        return StartupError(f"The GGUF cannot be loaded: {reason}")

    def _read(self, entry: _Entry, start: int, shape: list[int]) -> Weight:
        data = map_bytes(self._folder / entry.file, start, entry.size_bytes(shape))
        if entry.type in FLOATS:
            dtype = DTYPES[entry.type]
            return (data.clone() if start % dtype.itemsize else data).view(dtype).view(shape)
        rows = data.view(math.prod(shape[:-1]), -1)
        if entry.type in GGUF_TYPES and len(shape) == 2:
            return Quantized(GGUF_TYPES[entry.type], rows)
        if entry.type in _LOOKUP_TYPES and len(shape) == 2:
            return _as_q8_0(rows, entry.type)
        return _to_float16(rows, entry.type, shape[-1]).view(shape)


def _read_index(folder: Path) -> dict[str, _Entry]:
    index: dict[str, Any] = json.loads((folder / GGUF_INDEX).read_bytes())
    if index["version"] != _VERSION:
        raise ValueError(f"its {GGUF_INDEX} is of another version of tokenline; serve the file")
    entries = {name: _Entry(**fields) for name, fields in index["tensors"].items()}
    sizes = {file: (folder / file).stat().st_size for file in {x.file for x in entries.values()}}
    for name, entry in entries.items():
        if entry.start + entry.size_bytes(entry.shape) > sizes[entry.file]:
            raise ValueError(f"{entry.file} is cut short")
        for moved, size in ((entry.rows, entry.shape[0]), (entry.columns, entry.shape[-1])):
            if moved and not (all(moved[1:]) and (size - moved[0]) % math.prod(moved[1:]) == 0):
                raise ValueError(f"the shape of its {name} does not fit its heads")
    return entries


def _order(transposition: Transposition, size: int) -> Tensor:
    """Return, for each index in transformers' order, the index in the file."""
    start, *grid = transposition
    moved = torch.arange(start, size).view(-1, *grid).transpose(1, 2)
    return torch.cat([torch.arange(start), moved.flatten()])


def _is_readable(name: str) -> bool:
    kind = gguf.GGMLQuantizationType[name]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _to_float16(rows: Tensor, name: str, width: int) -> Tensor:
    kind, wide = gguf.GGMLQuantizationType[name], torch.empty(len(rows), width, dtype=torch.float16)
    for piece in row_slices(len(rows), width):
        wide[piece] = torch.from_numpy(gguf.dequantize(rows[piece].numpy(), kind))
    return wide


def _as_q8_0(rows: Tensor, name: str) -> Quantized:
    """Convert without loss: a block is a scale and 32 indexes into a table of 8-bit integers."""
    table = np.array(_LOOKUP_TYPES[name].kvalues, np.int8).view(np.uint8)
    kind, count = GGUF_TYPES["Q8_0"], rows.shape[1] // _LOOKUP_TYPES[name].type_size
    wide = np.empty((len(rows), count, kind.size_bytes), np.uint8)
    for piece in row_slices(*rows.shape):
        blocks = rows[piece].numpy().reshape(len(wide[piece]), count, -1)
        scales, indexes = blocks[..., :-16], blocks[..., -16:]
        if name == "MXFP4":  # its scale is an exponent
            scales = np.exp2(scales.astype(np.float32) - 128).astype(np.float16).view(np.uint8)
        wide[piece] = np.concatenate([scales, table[indexes & 15], table[indexes >> 4]], -1)
    return Quantized(kind, torch.from_numpy(wide).flatten(1))
