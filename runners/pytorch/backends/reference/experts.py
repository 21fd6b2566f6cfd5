"""A mixture of experts, with one pair of products for each expert that a row chose."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ...lora.patch import Patch
from ...ops import ClampedSwiglu, Experts, Function
from .weights import Weights

FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def mix_experts(
    op: Experts, x: Tensor, scores: Tensor, weights: Weights, patches: Mapping[str, Patch]
) -> Tensor:
    """x: [rows, width], all with the same `patches`. scores: [rows, experts]."""
    shares, chosen = scores.float().softmax(-1).topk(op.top_k)  # [rows, top_k]
    if op.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    if op.expert_scales:
        shares *= weights.small(op.expert_scales)[chosen]
    ranked, order = chosen.flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in ranked.cpu().unique(return_counts=True))

    def project(inputs: Tensor, name: str) -> Tensor:
        """inputs: [rows * top_k, in], in the order of their experts."""
        bias, patch, outputs = f"{name}_bias" if op.bias else None, patches.get(name), []
        for expert, rows in zip(experts, inputs.split(counts), strict=True):
            y = weights.multiply(rows, name, bias, expert)
            if patch and patch.a is not None and patch.b is not None:
                y += rows.float() @ patch.a[expert] @ patch.b[expert]
            outputs.append(y)
        return torch.cat(outputs)

    gate, up = project(x[order // op.top_k], f"{op.name}.gate_up_proj").chunk(2, -1)
    y = project(_gate(op.function, gate, up), f"{op.name}.down_proj")
    by_row = torch.empty_like(y).index_copy_(0, order, y).view(len(x), op.top_k, -1)
    return (by_row * shares[..., None]).sum(1).to(x.dtype)


def _gate(function: Function | ClampedSwiglu, gate: Tensor, up: Tensor) -> Tensor:
    if not isinstance(function, ClampedSwiglu):
        return FUNCTIONS[function](gate) * up
    gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
    return gate * torch.sigmoid(function.alpha * gate) * (up + 1)
