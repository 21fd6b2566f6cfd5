"""A mixture of experts, on rows that are sorted by the experts they chose."""

import functools
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ...lora.patch import Patch
from ...ops import ClampedSwiglu, Experts, Function
from .weights import WeightSource

FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def mix_experts(
    op: Experts, x: Tensor, scores: Tensor, weights: WeightSource, patches: Mapping[str, Patch]
) -> Tensor:
    """Run each row through its best experts, and return the weighted sum of their results.

    x: [rows, width], all with the same `patches`. scores: [rows, experts].
    """
    shares, chosen = scores.float().softmax(-1).topk(op.top_k)  # [rows, top_k]
    if op.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    if op.expert_scales:
        shares *= weights.float32(op.expert_scales)[chosen]
    ranked, order = chosen.flatten().sort(stable=True)
    every = torch.arange(op.count, device=x.device)
    ends = torch.searchsorted(ranked, every, right=True, out_int32=True)

    def project(inputs: Tensor, name: str) -> Tensor:
        """inputs: [rows * top_k, in], in the order of their experts."""
        bias, patch = f"{name}_bias" if op.bias else None, patches.get(name)
        if (stacked := weights.stacked(name)) is not None:  # which reads nothing back from a GPU
            y = functional.grouped_mm(inputs, stacked.mT, offs=ends)
            y = y + weights.look_up(bias, ranked) if bias else y
        else:
            y = torch.cat([weights.multiply(inputs[at], name, bias, e) for e, at in _in_use(ends)])
        if patch and patch.a is not None and patch.b is not None:
            for expert, at in _in_use(ends):
                y[at] += inputs[at].float() @ patch.a[expert] @ patch.b[expert]
        return y

    gate, up = project(x[order // op.top_k], f"{op.name}.gate_up_proj").chunk(2, -1)
    y = project(_gate(op.function, gate, up), f"{op.name}.down_proj")
    by_row = torch.empty_like(y).index_copy_(0, order, y).view(len(x), op.top_k, -1)
    return (by_row * shares[..., None]).sum(1).to(x.dtype)


def _in_use(ends: Tensor) -> list[tuple[int, slice]]:
    """Return each expert that some row chose, and where its rows are."""
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return [(expert, slice(start, end)) for expert, (start, end) in bounds if start < end]


def _gate(function: Function | ClampedSwiglu, gate: Tensor, up: Tensor) -> Tensor:
    if not isinstance(function, ClampedSwiglu):
        return FUNCTIONS[function](gate) * up
    gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
    return gate * torch.sigmoid(function.alpha * gate) * (up + 1)
