"""Finds a graph's tensors in a model's files, and checks their shapes, which back ends trust."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..graph import Graph
from ..ops import Experts
from .affine import affine_reader
from .experts import ExpertReader, expert_readers
from .files import GGUF_INDEX, TensorFiles, Weight, as_tensor, is_same
from .safetensors import Safetensors


class Checkpoint:
    """Gives each of `graph.tensors` by name, in the graph's shape and the stored dtype.

    A quantized weight comes in float32, or as it is from `stored`.
    Making one reads only the files' headers, and raises `NotCoveredError` if a tensor is missing.
    For a GGUF, which nothing else can load, that is a `StartupError`.
    """

    def __init__(self, folder: Path, graph: Graph) -> None:
        files = self._files = _open_files(folder)
        self.stored_names = frozenset(files)  # also those that the graph does not read
        self.is_quantized = type(files) is not Safetensors  # or a GGUF, of whatever type
        self._shapes = graph.tensors
        self._experts: dict[str, ExpertReader] = {}
        for op in graph.all(Experts):
            self._experts |= expert_readers(files, op)
        head, embedding = f"{graph.head.name}.weight", f"{graph.head.tied_to}.weight"
        may_tie = graph.head.tied_to is not None
        for name, shape in graph.tensors.items():
            is_left_out = name == head and may_tie and head not in files  # a tied head may be
            if name not in self._experts and not is_left_out:
                files.require(name, shape)
        if files.is_gguf:  # whose config is a guess from its tensors
            for name in files:
                if name.endswith(".bias") and name not in graph.tensors:
                    raise files.refusal(f"it has {name}, which its family does not have")
        # Like transformers, prefer a saved head to the config's word that it is tied.
        self.is_tied = may_tie and (head not in files or is_same(files[head], files[embedding]))
        self._aliases = {head: embedding} if self.is_tied else {}

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def __getitem__(self, name: str) -> Tensor:
        if name in self._experts:
            return torch.stack([self.expert(name, i) for i in range(self._shapes[name][0])])
        return as_tensor(self.stored(name))

    def expert(self, name: str, index: int) -> Tensor:
        """Return `self[name][index]` of a stack of experts, without reading the other experts."""
        return as_tensor(self.stored_expert(name, index))

    def stored(self, name: str) -> Weight:
        """Like `self[name]`, but a quantized matrix stays in its blocks."""
        return self[name] if name in self._experts else self._files[self._aliases.get(name, name)]

    def stored_expert(self, name: str, index: int) -> Weight:
        """Like `expert`, but a quantized matrix stays in its blocks."""
        return self._experts[name](index) if name in self._experts else self[name][index]


def is_gguf(folder: Path) -> bool:
    return (folder / GGUF_INDEX).is_file()


def _open_files(folder: Path) -> TensorFiles:
    if is_gguf(folder):
        from .gguf import GgufFiles  # other models run without the gguf package

        return GgufFiles(folder)
    return (affine_reader(_quantization(folder / "config.json")) or Safetensors)(folder)


def _quantization(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    parts = (part.get("quantization_config") for part in (config, config.get("text_config") or {}))
    return next((part for part in parts if isinstance(part, dict)), {})
