"""A graph's tensors. Back ends trust the graph's sizes, so each tensor must have its shape."""

from pathlib import Path

import torch
from torch import Tensor

from ..graph import Graph
from ..ops import Experts
from .experts import Reader, expert_readers
from .files import Files


class Checkpoint:
    """Gives each of `graph.tensors` by name, in the graph's shape and the stored dtype.

    Making one reads only the files' headers, and raises `NotCoveredError` if a tensor is missing.
    """

    def __init__(self, folder: Path, graph: Graph) -> None:
        files = self._files = Files(folder)
        self.stored_names = frozenset(files)  # also those that the graph does not read
        self._shapes = graph.tensors
        self._experts: dict[str, Reader] = {}
        for op in graph.all(Experts):
            self._experts |= expert_readers(files, op)
        head, embedding = f"{graph.head.name}.weight", f"{graph.head.tied_to}.weight"
        may_tie = graph.head.tied_to is not None
        for name, shape in graph.tensors.items():
            if name not in self._experts and not (name == head and may_tie and head not in files):
                files.require(name, shape)
        # Like transformers, prefer a saved head to the config's word that it is tied.
        self.is_tied = may_tie and (head not in files or torch.equal(files[head], files[embedding]))
        self._aliases = {head: embedding} if self.is_tied else {}

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def __getitem__(self, name: str) -> Tensor:
        if name in self._experts:
            return torch.stack([self.expert(name, i) for i in range(self._shapes[name][0])])
        return self._files[self._aliases.get(name, name)]

    def expert(self, name: str, index: int) -> Tensor:
        """`self[name][index]` of a tensor of `Experts`, without reading the other experts."""
        return self._experts[name](index) if name in self._experts else self[name][index]
