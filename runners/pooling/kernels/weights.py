"""An encoder's layers, packed for the kernels, as the base model or one adapter has them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokenline.errors import AdapterError, shown

from ...pytorch.backends.cpu.arena import Arena
from ...pytorch.backends.cpu.formats import WeightFormat, pack_small
from ...pytorch.backends.cpu.vectors import Tile
from ...pytorch.lora import Patch
from .families import Family
from .rowwise import Layer, Linear, Norm

ADAPTER_SLAB_BYTES = 1 << 20


class LayerTable:
    """The `Layer` records at `address`, and the memory that they alone point to."""

    def __init__(self, arena: Arena, layers: list[Layer]) -> None:
        self._arena = arena
        self.address = arena.table(*layers)
        self.size_bytes = arena.taken_bytes


class Weights:
    """Packs the base model once. An adapter's table shares all that the adapter leaves alone."""

    def __init__(self, network: Any, family: Family, form: WeightFormat, tile: Tile) -> None:
        self._form, self._tile = form, tile
        self._modules: dict[str, Any] = dict(network.named_modules())
        prefix = "" if network.base_model is network else f"{network.base_model_prefix}."
        self._stack = prefix + family.layers.partition(".")[0]  # the module that the kernels run
        self.num_layers = len(self._modules[prefix + family.layers])
        # For each layer, its modules in the order of `Layer`'s fields.
        self._names = [
            [f"{prefix}{family.layers}.{index}.{getattr(family, part)}" for part in Layer._fields]
            for index in range(self.num_layers)
        ]
        arena = Arena()
        self._base = {name: self._pack(name, arena) for names in self._names for name in names}
        self.base = self._table(self._base, arena)
        first = self._modules[self._names[0][Layer._fields.index("up")]]
        self.width: int = first.in_features
        self.widest: int = max(first.in_features, first.out_features)

    def adapted(self, patches: Mapping[str, Patch]) -> LayerTable:
        """Patches of the embeddings and of the head are not the kernels' concern."""
        arena, records = Arena(ADAPTER_SLAB_BYTES), dict(self._base)
        for name, patch in patches.items():
            if name in records and patch.replacement:
                records[name] = _norm(patch.replacement, arena)
            elif name in records:
                records[name] = self._adapt(name, patch, arena)
            elif name.startswith(f"{self._stack}."):
                raise AdapterError(f"it changes {shown(name, 160)}, which all inputs must share")
        return self._table(records, arena)

    def _table(self, records: Mapping[str, Any], arena: Arena) -> LayerTable:
        return LayerTable(arena, [Layer(*map(records.__getitem__, names)) for names in self._names])

    def _pack(self, name: str, arena: Arena) -> Any:
        module = self._modules[name]
        if isinstance(module, nn.LayerNorm):
            return _norm(module, arena)
        weight = self._form.pack([module.weight], self._tile, arena)
        return Linear(weight, module.in_features, module.out_features, arena.vector(module.bias))

    def _adapt(self, name: str, patch: Patch, arena: Arena) -> Linear:
        linear: Linear = self._base[name]
        bias: Tensor = self._modules[name].bias
        if patch.token_ids is not None:
            raise AdapterError(f"it has trainable tokens for {shown(name, 160)}, a linear layer")
        if patch.weight is not None:
            linear = linear._replace(weight=self._form.pack([patch.weight], self._tile, arena))
            bias = torch.zeros_like(bias) if patch.bias is None else patch.bias
        if patch.a is not None and patch.b is not None:
            a, b = patch.a, patch.b
            if len(b) > self.widest:  # scratch memory has no room for such a rank
                a, b = torch.eye(len(a)), a @ b
            down, up = (pack_small(x.numpy(), self._tile, arena, may_round=False) for x in (a, b))
            linear = linear._replace(a=down, b=up)
        if patch.scale is not None:
            linear, bias = linear._replace(scale=arena.vector(patch.scale)), bias * patch.scale
        if patch.shift is not None:
            bias = bias + patch.shift
        return linear._replace(bias=arena.vector(bias))


def _norm(module: Any, arena: Arena) -> Norm:
    return Norm(arena.vector(module.weight), arena.vector(module.bias), module.eps)
