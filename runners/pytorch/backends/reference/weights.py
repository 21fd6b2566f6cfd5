"""Where the operations find their tensors: on a device, or still in the checkpoint."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...checkpoints import Checkpoint, Weight
from ...checkpoints.files import copy_rows, row_slices
from ...graph import Graph


class WeightSource(Protocol):
    """A graph's tensors, and the products with them. Results have the model's `dtype`."""

    device: torch.device
    dtype: torch.dtype

    def float32(self, name: str) -> Tensor:
        """Return a small tensor in float32: any but those of embeddings, linears and experts."""

    def look_up(self, name: str, ids: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor, name: str, bias: str | None, expert: int | None = None) -> Tensor:
        """Return x @ weight.T + bias, or the same with one expert's part of both."""

    def stacked(self, name: str) -> Tensor | None:
        """Return all experts' weights, [experts, out, in], if `grouped_mm` can take them."""


class DeviceWeights:
    """All of a model's tensors, copied to a device. Quantized ones are converted to `dtype`."""

    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device, self.dtype = device, dtype
        self._can_group = device.type == "cpu"
        if device.type == "cuda" and dtype == torch.bfloat16:
            self._can_group = torch.cuda.get_device_capability(device) >= (8, 0)
        self._tensors: dict[str, Tensor] = {}
        for op in graph.ops:
            for name, shape in op.tensors.items():
                if isinstance(op, ops.Experts) and name != op.expert_scales:
                    held = torch.empty(shape, dtype=dtype, device=device)
                    for index in range(op.count):
                        copy_rows(held[index], checkpoint.stored_expert(name, index))
                elif op is graph.head and checkpoint.is_tied and name.endswith(".weight"):
                    held = self._tensors[f"{graph.head.tied_to}.weight"]
                else:
                    is_float32 = not isinstance(op, ops.Embed | ops.Linear)
                    # A copy, as the file may change or go while the model runs.
                    held_as = torch.float32 if is_float32 else dtype
                    held = torch.empty(shape, dtype=held_as, device=device)
                    copy_rows(held, checkpoint.stored(name))
                self._tensors[name] = held

    def float32(self, name: str) -> Tensor:
        return self._tensors[name]

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._tensors[name])

    def multiply(self, x: Tensor, name: str, bias: str | None, expert: int | None = None) -> Tensor:
        held = self._tensors
        if expert is None:
            return functional.linear(x, held[name], held[bias] if bias else None)
        return functional.linear(x, held[name][expert], held[bias][expert] if bias else None)

    def stacked(self, name: str) -> Tensor | None:
        weights = self._tensors[name]
        is_aligned = all(size * self.dtype.itemsize % 16 == 0 for size in weights.shape[1:])
        return weights if self._can_group and is_aligned else None


class CheckpointWeights:
    """Reads each tensor as it is needed, for one pass in float32 with no copy of the model."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def float32(self, name: str) -> Tensor:
        return self._checkpoint[name].float()

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        return self._checkpoint.stored(name)[ids].float()

    def multiply(self, x: Tensor, name: str, bias: str | None, expert: int | None = None) -> Tensor:
        weight = self._read(name, expert)
        chunks = (weight[rows].float() for rows in row_slices(*weight.shape))
        y = torch.cat([x @ chunk.T for chunk in chunks], -1)
        return y + self._read(bias, expert).float() if bias else y

    def stacked(self, name: str) -> None:
        """Only the experts in use are read."""

    def _read(self, name: str, expert: int | None) -> Weight:
        if expert is None:
            return self._checkpoint.stored(name)
        return self._checkpoint.stored_expert(name, expert)
