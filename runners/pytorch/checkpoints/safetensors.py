"""A folder's safetensors files, under the names of the text-only model."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..ops import NotCoveredError
from .files import DTYPES, TensorFiles, Weight, map_bytes

# Where a checkpoint may keep what the text-only model has under `model.`.
_DECODERS = ("model.language_model.", "language_model.model.", "model.text_model.")
_RENAMED = {"language_model.lm_head.": "lm_head.", ".block_sparse_moe.": ".mlp."}


class _Entry(NamedTuple):
    file: Path
    start: int  # in bytes
    end: int
    dtype: str
    shape: tuple[int, ...]


class Safetensors(TensorFiles):
    """The tensors of `model.safetensors`, or of the files in its index."""

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        try:
            for file in _weight_files(folder):
                self._entries |= _read_header(file)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            raise NotCoveredError("it has no readable safetensors weights") from None
        self.headers = {name: (entry.dtype, entry.shape) for name, entry in self._entries.items()}

    def __getitem__(self, name: str) -> Weight:
        return self.raw(name)

    def raw(self, name: str) -> Tensor:
        """Return a tensor just as its file has it."""
        entry = self._entries[name]
        data = map_bytes(entry.file, entry.start, entry.end - entry.start)
        dtype = DTYPES[entry.dtype]
        if entry.start % dtype.itemsize:  # a view must be aligned to its items
            data = data.clone()
        return data.view(dtype).view(entry.shape)


def _read_header(file: Path) -> dict[str, _Entry]:
    """Return where each tensor lies.

    `safe_open` only validates the file. To read through it would parse the header for each mapping.
    """
    with safe_open(file, "pt"), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        base = stream.tell()
    header.pop("__metadata__", None)
    entries = {}
    for key, fields in header.items():
        start, end = (base + offset for offset in fields["data_offsets"])
        entries[text_name(key)] = _Entry(file, start, end, fields["dtype"], tuple(fields["shape"]))
    return entries


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def text_name(key: str) -> str:
    """Return a tensor's name in the text-only model."""
    while prefix := next(filter(key.startswith, _DECODERS), None):
        key = "model." + key.removeprefix(prefix)
    for old, new in _RENAMED.items():
        key = key.replace(old, new)
    return key
