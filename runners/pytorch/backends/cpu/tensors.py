"""A checkpoint's tensors. The kernels trust a decoder's sizes, so each must have its shape."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .decoder import EMBEDDING, HEAD, Decoder, NotCoveredError


class Checkpoint:
    """A decoder's tensors by name. Each is mapped only while it is in use, to spare memory."""

    def __init__(self, folder: Path, decoder: Decoder) -> None:
        self._files: dict[str, Path] = {}
        found = {}
        try:
            for file in _weight_files(folder):
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        piece = tensors.get_slice(name)
                        if piece.get_dtype() in ("BF16", "F16", "F32"):
                            self._files[name], found[name] = file, tuple(piece.get_shape())
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
            raise NotCoveredError("it has no readable safetensors weights") from None

        # Like transformers, prefer a saved head to the config's word that it is tied.
        head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
        self._wanted = decoder.tensor_shapes()
        if decoder.is_tied and head not in found:
            del self._wanted[head]
        for name, shape in self._wanted.items():
            if found.get(name) != shape:
                raise NotCoveredError(f"it has no {name} of the shape {shape}")
        is_tied = head not in found or (
            decoder.is_tied and torch.equal(self[head], self[embedding])
        )
        self.head = EMBEDDING if is_tied else HEAD

    def __contains__(self, name: str) -> bool:
        return name in self._wanted

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]
