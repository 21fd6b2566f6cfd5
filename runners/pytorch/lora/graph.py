"""Fitting an adapter to a graph and its checkpoint, with no transformers network."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenline.contract import Adapter

from .. import ops
from ..graph import Graph
from .base import cannot_replace
from .experts import STACKS, in_graph_layout
from .fit import fit
from .names import with_graph_names
from .patch import Patch

if TYPE_CHECKING:
    from ..checkpoints import Checkpoint

_CPU = torch.device("cpu")


@torch.no_grad()
def fit_graph(
    adapter: Adapter,
    graph: Graph,
    checkpoint: "Checkpoint",
    device: torch.device = _CPU,
    dtype: torch.dtype = torch.float32,
) -> tuple[dict[str, Patch], int]:
    """Return the patches by module and the adapter's vocabulary size, or raise `AdapterError`."""
    adapter = in_graph_layout(with_graph_names(adapter, graph, checkpoint), graph)
    return fit(adapter, GraphView(graph, checkpoint, device, dtype))


class GraphView:
    """The `BaseModelView` of a graph and its checkpoint."""

    def __init__(
        self, graph: Graph, checkpoint: "Checkpoint", device: torch.device, dtype: torch.dtype
    ) -> None:
        self._graph = graph
        self._checkpoint = checkpoint
        self._device = device
        self.dtype = dtype
        tables = {op.name: (op.size, op.vocab_size) for op in graph.all(ops.Embed)}
        self._linears = {op.name: (op.outputs, op.x.width) for op in graph.all(ops.Linear)}
        self._norms = {op.name for op in graph.all(ops.Norm)}
        self._tables = tables.keys()
        stacks = [f"{op.name}.{stack}" for op in graph.all(ops.Experts) for stack in STACKS]
        self.shapes = {**tables, **self._linears, **{name: graph.tensors[name] for name in stacks}}
        self.head, self.vocab_size = graph.head.name, graph.head.outputs
        self.embedding = graph.head.tied_to or next(iter(tables))
        self.vocabulary_modules = [*tables, self.head]
        self._tied = (
            [f"{self.embedding}.weight", f"{self.head}.weight"] if checkpoint.is_tied else []
        )

    def is_embedding(self, module: str) -> bool:
        return module in self._tables

    def is_linear(self, module: str) -> bool:
        return module in self._linears

    def is_transposed(self, module: str) -> bool:
        return False

    def tied_to(self, parameter: str) -> list[str]:
        return [name for name in self._tied if name != parameter and parameter in self._tied]

    def device_of(self, module: str) -> torch.device:
        return self._device

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self.dtype

    def tensor(self, module: str, name: str) -> Tensor | None:
        if (full_name := f"{module}.{name}") not in self._graph.tensors:
            return None
        tensor = self._checkpoint[full_name]
        # A patch may keep a bias, and must not keep the file mapped.
        return tensor.to(self.dtype, copy=True) if tensor.ndim == 1 else tensor

    def replace_other(self, patch: Patch, module: str, tensors: dict[str, Tensor]) -> None:
        if module not in self._norms:
            name = f"{module}.{min(tensors)}"
            kind = next(type(op).__name__ for op in self._graph.ops if name in op.tensors)
            raise cannot_replace(module, f"layer of the kind {kind}")
        patch.weight = tensors["weight"]
