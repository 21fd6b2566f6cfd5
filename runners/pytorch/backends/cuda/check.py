"""The start-up check of the kernels and the graphs, on the device and with the model's weights."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ...graph import Graph
from ...lora.patch import Patch
from ...model import Span
from ...selfcheck import ROUNDED_TOLERANCE, attach_scratch, find_fault, probe_ids, tolerance_for
from ..reference.model import logits_in_one_pass
from .kernels.lora import SLOT_RANK
from .model import CudaModel
from .slots import DeviceAdapter

_IN_SLOTS, _AS_PATCHES = "self-check in slots", "self-check as patches"
_STRENGTH = 0.3  # of the probe's LoRA, beside the layer that it changes


def find_cuda_fault(model: CudaModel, graph: Graph) -> str | None:
    """Say what is wrong, or return None. The probes reach both prefill and replayed graphs."""
    probes = probe_ids(model.info)
    expected = logits_in_one_pass(graph, model.weights, probes)
    dtype = model.weights.dtype
    tolerance = tolerance_for(graph, dtype)
    # Fused kernels round to 16 bits in other places than plain PyTorch, and layers amplify that.
    allowed = tolerance if dtype == torch.float32 else ROUNDED_TOLERANCE
    fault = find_fault(model, lambda ids: expected[probes.index(list(ids))], allowed)
    if fault or not model.slots.count:
        return fault
    patches, vocab_size = _random_lora(model), model.info.vocab_size
    model.adapters[_IN_SLOTS] = model.slots.split(patches, vocab_size)
    model.adapters[_AS_PATCHES] = DeviceAdapter({}, patches, 0, vocab_size)
    attach_scratch(model, num_pages=3, num_states=3)
    actual, wanted = (_decode(model, probes[0], digest) for digest in (_IN_SLOTS, _AS_PATCHES))
    for digest in (_IN_SLOTS, _AS_PATCHES):
        model.unload_adapter(digest)
    error = float((actual - wanted).norm() / wanted.norm().clamp(min=1e-12))
    if error <= 2 * tolerance:  # slots round the LoRA too, which patches keep in float32
        return None
    return f"its LoRA kernels are {error:.1%} off plain PyTorch"


def _random_lora(model: CudaModel) -> dict[str, Patch]:
    """Make a LoRA for the model's first and last layers, of a rank that takes two slots."""
    random, rank = torch.Generator().manual_seed(0), SLOT_RANK + 3
    projections, patches = model.weights.projections, {}
    for each in projections[:4] + projections[-4:]:
        spread = _STRENGTH * float(each.weight[: each.bounds[-1]].std())
        for op in each.layers:
            a = torch.randn(op.x.width, rank, generator=random) * spread
            b = torch.randn(rank, op.outputs, generator=random) * rank**-0.5
            patches[op.name] = Patch(a=a.to(model.device), b=b.to(model.device))
    return patches


def _decode(model: CudaModel, ids: Sequence[int], digest: str) -> Tensor:
    """Return the centred logits of two rows with the adapter, around one without."""
    spans = [
        Span(row, [ids[row % len(ids)]], 0, [row], 1, digest, window_pages=[row], state=row)
        for row in range(3)
    ]
    spans[1] = dataclasses.replace(spans[1], adapter=None)
    logits = model.forward(spans)
    return logits - logits.mean(-1, keepdim=True)
