"""A model's tensors on the device. Linear layers that share an input are one matrix."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...checkpoints import Checkpoint
from ...graph import Graph
from ..reference.weights import DeviceWeights

_ALIGNED_OUTPUTS = 16  # cuBLAS takes slow kernels for rows that are not aligned


@dataclass(frozen=True, eq=False)
class Projection:
    """Linear layers of one input, with their outputs side by side."""

    layers: list[ops.Linear]
    bounds: list[int]  # where each layer's outputs start, and where the last one's end
    weight: Tensor  # [outputs of all and some of padding, in]
    bias: Tensor | None


class FusedWeights(DeviceWeights):
    """The reference back end's weights, of which the linear layers' are views of projections."""

    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(graph, checkpoint, device, dtype)
        by_input: dict[ops.Op, list[ops.Linear]] = {}
        for op in graph.all(ops.Linear):
            if op is not graph.head:
                by_input.setdefault(op.x, []).append(op)
        self.projections = [self._fuse(layers) for layers in by_input.values()]

    def _fuse(self, layers: list[ops.Linear]) -> Projection:
        bounds = list(itertools.accumulate((op.outputs for op in layers), initial=0))
        outputs = bounds[-1] + -bounds[-1] % _ALIGNED_OUTPUTS
        weight = torch.zeros(outputs, layers[0].x.width, dtype=self.dtype, device=self.device)
        bias = weight.new_zeros(outputs) if any(op.bias for op in layers) else None
        for op, (start, end) in zip(layers, itertools.pairwise(bounds), strict=True):
            self._move(f"{op.name}.weight", weight[start:end])
            if op.bias and bias is not None:
                self._move(f"{op.name}.bias", bias[start:end])
        torch.cuda.empty_cache()  # or later matrices would leave gaps in what the old ones held
        return Projection(layers, bounds, weight, bias)

    def _move(self, name: str, place: Tensor) -> None:
        self._tensors[name] = place.copy_(self._tensors[name])
