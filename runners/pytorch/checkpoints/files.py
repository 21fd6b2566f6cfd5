"""A folder's safetensors files, under the names of the text-only model."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..ops import NotCoveredError

FLOATS = ("BF16", "F16", "F32")
# Where a checkpoint may keep what the text-only model has under `model.`.
_DECODERS = ("model.language_model.", "language_model.model.", "model.text_model.")
_RENAMED = {"language_model.lm_head.": "lm_head.", ".block_sparse_moe.": ".mlp."}


class _Entry(NamedTuple):
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class Files:
    """The stored tensors by name. Each is mapped only while it is in use, to spare memory."""

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        try:
            for file in _weight_files(folder):
                with safe_open(file, "pt") as tensors:
                    for key in tensors.keys():  # noqa: SIM118
                        piece = tensors.get_slice(key)
                        entry = _Entry(file, key, piece.get_dtype(), tuple(piece.get_shape()))
                        self._entries[_text_name(key)] = entry
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            raise NotCoveredError("it has no readable safetensors weights") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        with safe_open(entry.file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(entry.key)
        return tensor

    def has(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> bool:
        entry = self._entries.get(name)
        return entry is not None and entry.shape == shape and entry.dtype in dtypes

    def require(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> None:
        if not self.has(name, shape, dtypes):
            raise NotCoveredError(f"it has no {name} of the shape {shape}")


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _text_name(key: str) -> str:
    while prefix := next(filter(key.startswith, _DECODERS), None):
        key = "model." + key.removeprefix(prefix)
    for old, new in _RENAMED.items():
        key = key.replace(old, new)
    return key
