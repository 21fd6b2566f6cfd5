"""An adapter's patches, packed into the table that kernels read."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ... import ops
from ...lora.patch import Patch
from .arena import Arena
from .formats import exact_format, pack_small
from .linear import ModuleUpdate
from .matrix import Matrix
from .native import Words, address_of, to_words
from .tables import Variant
from .weights import Module, Weights

_UPDATE_WORDS = len(to_words(ModuleUpdate()))


class PackedAdapter:
    """An adapter as kernels read it. `variant` points into memory that this object owns."""

    def __init__(self, patches: Mapping[str, Patch], vocab_size: int, weights: Weights) -> None:
        self._tile, self._may_round = weights.tile, weights.is_rounded
        # Room for LoRA and its padding. Only what is written takes RAM.
        pairs = (x for patch in patches.values() for x in (patch.a, patch.b) if x is not None)
        self._arena = Arena(2 * sum(x.nbytes for x in pairs) + (1 << 18))
        self._packed: dict[int, Matrix] = {}  # by address, so that tied weights are packed once
        table = self._arena.take(len(weights.modules) * _UPDATE_WORDS, np.int64)
        for name, patch in patches.items():
            module = weights.modules[name]
            table.reshape(-1, _UPDATE_WORDS)[module.place] = to_words(self._update(module, patch))
        self.variant = Variant(vocab_size, address_of(table), weights.graph.head.name in patches)
        self.size_bytes = self._arena.taken_bytes

    def _update(self, module: Module, patch: Patch) -> ModuleUpdate:
        arena, op = self._arena, module.op
        update = ModuleUpdate(column=module.column)
        if isinstance(op, ops.Norm):
            assert patch.weight is not None
            return update._replace(scale=arena.vector(patch.weight.numpy() + op.offset))
        if patch.weight is not None:
            update = update._replace(weight=self._pack(patch.weight), weight_rows=len(patch.weight))
            if patch.bias is not None:
                update = update._replace(bias=arena.vector(patch.bias.numpy()))
        if patch.token_ids is not None and patch.token_rows is not None:
            ids = arena.take(len(patch.token_ids), np.int64)
            ids[:] = patch.token_ids.numpy()
            biases = np.zeros(len(ids)) if patch.bias is None else patch.bias.numpy()[ids]
            update = update._replace(
                num_tokens=len(ids),
                token_ids=Words(address_of(ids)),
                token_rows=arena.vector(patch.token_rows.numpy()),
                token_biases=arena.vector(biases),
            )
        if patch.a is not None and patch.b is not None and patch.a.numel():
            if isinstance(op, ops.Embed):
                rows = arena.vector(patch.a.numpy())
                update = update._replace(a_rows=rows, num_a_rows=len(patch.a))
            else:
                update = update._replace(a=self._pack_factor(patch.a))
            update = update._replace(b=self._pack_factor(patch.b))
        if (scale := patch.scale) is not None:
            update = update._replace(scale=arena.vector(scale.numpy()), num_scales=len(scale))
        if (shift := patch.shift) is not None:
            update = update._replace(shift=arena.vector(shift.numpy()), num_shifts=len(shift))
        return update

    def _pack_factor(self, factor: Tensor) -> Matrix:
        return pack_small(factor.numpy(), self._tile, self._arena, self._may_round)

    def _pack(self, weight: Tensor) -> Matrix:
        if (key := weight.data_ptr()) not in self._packed:
            self._packed[key] = exact_format([weight]).pack([weight], self._tile, self._arena)
        return self._packed[key]
