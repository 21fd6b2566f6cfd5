"""An adapter's tensors for experts, in a graph's layout: one stack, with gate before up."""

import dataclasses
import re
from collections import defaultdict

import torch
from torch import Tensor

from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError

from .. import ops
from ..graph import Graph

STACKS = ("gate_up_proj", "down_proj")
# Before transformers 5, each expert was three linear layers. Mixtral numbered them.
_SEPARATE = re.compile(r"(.+)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w1|w3|w2)")
_NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

_Part = tuple[int | slice, int, Lora]  # which experts, the first output in the stack, their pair


def in_graph_layout(adapter: Adapter, graph: Graph) -> Adapter:
    """Restack and reorder the adapter's tensors for experts. Its other tensors stay as they are."""
    layers = {op.name: op for op in graph.all(ops.Experts)}
    loras: dict[str, Lora] = {}
    parts: dict[str, list[_Part]] = defaultdict(list)
    for name, lora in adapter.loras.items():
        found = _SEPARATE.fullmatch(name)
        if found and (op := layers.get(found[1])) and int(found[2]) < op.count:
            role = _NUMBERED.get(found[3], found[3])
            is_down = role == "down_proj"
            _check(name, lora, (op.width, op.inner) if is_down else (op.inner, op.width))
            start = op.inner if role == "up_proj" else 0
            stack = "down_proj" if is_down else "gate_up_proj"
            parts[f"{op.name}.{stack}"].append((int(found[2]), start, lora))
        elif name.endswith("gate_up_proj") and lora.is_stacked and _is_interleaved(name, layers):
            loras[name] = dataclasses.replace(lora, b=_gate_first(lora.b))
        else:
            loras[name] = lora
    for name, found_parts in parts.items():
        if name in loras:  # a blend of both forms
            _check(name, loras[name], graph.tensors[name])
            found_parts.append((slice(None), 0, loras[name]))
        loras[name] = _stack(found_parts, graph.tensors[name])
    parameters = dict(adapter.parameters)
    for name, tensor in adapter.parameters.items():
        if tensor.ndim > 1 and _is_interleaved(name, layers):
            tensor = tensor.mT if tensor.ndim == 3 else tensor  # saved as [experts, in, out]
            parameters[name] = _gate_first(tensor) if "gate_up_proj" in name else tensor
    return dataclasses.replace(adapter, loras=loras, parameters=parameters)


def _is_interleaved(parameter: str, layers: dict[str, ops.Experts]) -> bool:
    """Return whether transformers alternates gate and up here, as it does only for gpt-oss."""
    op = layers.get(parameter.rpartition(".")[0])
    return op is not None and isinstance(op.function, ops.ClampedSwiglu)


def _gate_first(tensor: Tensor) -> Tensor:
    return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1)


def _check(name: str, lora: Lora, shape: tuple[int, ...]) -> None:
    if lora.bias is not None or lora.magnitude is not None or lora.is_embedding:
        raise AdapterError(f"its tensors for {name} are not plain LoRA, which experts need")
    Adapter(digest="", loras={name: lora}).check_fit({name: shape})


def _stack(parts: list[_Part], shape: tuple[int, ...]) -> Lora:
    """Join LoRAs into one stack. Each takes ranks of its own, and unused ranks hold zeros."""
    count, outputs, inputs = shape
    used, firsts = torch.zeros(count, dtype=torch.int64), []
    for experts, _, lora in parts:
        firsts.append(int(used[experts].max()))
        used[experts] = firsts[-1] + lora.rank
    rank = int(used.max())
    a, b = torch.zeros(count, rank, inputs), torch.zeros(count, outputs, rank)
    for (experts, start, lora), first in zip(parts, firsts, strict=True):
        ranks = slice(first, first + lora.rank)
        a[experts, ranks] = lora.a
        b[experts, start : start + lora.b.shape[-2], ranks] = lora.b
    return Lora(a, b)
