"""A checkpoint, and adapters for it, packed for the kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from tokenline.contract import Adapter
from tokenline.errors import AdapterError

from .arena import Arena
from .decoder import EMBEDDING, FUSED, HEAD_NORMS, LAST_NORM, NORMS, Decoder, in_layer
from .linear import MAX_RANK, Update
from .matrix import NO_MATRIX, Matrix, exact_format, pack, pack_small, packed_bytes
from .native import address_of, round_up, to_words
from .tensors import Checkpoint
from .tile import Format, Tile


class Fused(NamedTuple):
    """Linear layers that share an input, stacked."""

    weight: Matrix
    bias: int  # 0 for none
    inputs: int
    first_module: int  # its modules' place in an adapter's table
    modules: int


class Block(NamedTuple):
    linears: dict[str, Fused]  # by the keys of FUSED
    gains: dict[str, int]  # by norm; 0 for one that the model lacks


class Weights:
    """Laid out in the order of use, so that prefetching runs on from one layer into the next."""

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, tile: Tile, is_int8: bool) -> None:
        self.decoder, self.tile, self.is_int8 = decoder, tile, is_int8
        self.formats: set[Format] = set()
        self._arena = Arena()
        # The column at which each module's output starts, in its fused layer.
        self.columns: dict[str, int] = {}
        for group in FUSED.values():
            widths = (round_up(decoder.linears[module][0], tile.columns) for module in group)
            self.columns |= zip(group, accumulate(widths, initial=0), strict=False)
        # An adapter's table has an entry for each of these, in this order.
        self._modules = {
            in_layer(layer, module): module
            for layer in range(len(decoder.windows))
            for module in decoder.linears
        }
        self._places = {name: place for place, name in enumerate(self._modules)}

        def gains(module: str) -> int:
            name = f"{module}.weight"
            return self._arena.vector(checkpoint[name]) if name in checkpoint else 0

        self.blocks = [
            Block(
                {
                    key: self._fuse(checkpoint, [in_layer(layer, module) for module in group])
                    for key, group in FUSED.items()
                },
                {norm: gains(in_layer(layer, norm)) for norm in NORMS + HEAD_NORMS},
            )
            for layer in range(len(decoder.windows))
        ]
        self.last_gains = gains(LAST_NORM)
        self.head = self._fuse(checkpoint, [checkpoint.head])
        self.embedding = self.head.weight
        if is_int8 or checkpoint.head != EMBEDDING:
            table = [checkpoint[f"{EMBEDDING}.weight"]]
            self.embedding = pack(table, tile, exact_format(table), self._arena)
        self.frequencies = self._arena.vector(decoder.frequencies)

    def _fuse(self, checkpoint: Checkpoint, modules: Sequence[str]) -> Fused:
        parts = [checkpoint[f"{module}.weight"] for module in modules]
        form = Format.INT8 if self.is_int8 else exact_format(parts)
        self.formats.add(form)
        bias = 0
        if f"{modules[0]}.bias" in checkpoint:
            biases = (checkpoint[f"{module}.bias"] for module in modules)
            padded = [torch.nn.functional.pad(b, (0, -len(b) % self.tile.columns)) for b in biases]
            bias = self._arena.vector(torch.cat(padded))
        weight = pack(parts, self.tile, form, self._arena)
        places = [self._places[module] for module in modules if module in self._places]
        return Fused(weight, bias, parts[0].shape[1], min(places, default=0), len(places))

    def obstacle(self, adapter: Adapter) -> str | None:
        """What an adapter holds that the kernels lack. A misfit is an `AdapterError`."""
        decoder = self.decoder
        shapes = {name: decoder.linears[module] for name, module in self._modules.items()}
        if adapter.extras:  # judged as far as it can be, before the general model loads for it
            in_blocks = {name: adapter.loras[name] for name in shapes if name in adapter.loras}
            Adapter(digest=adapter.digest, loras=in_blocks).check_fit(shapes)
            return adapter.extras
        shapes["lm_head"] = decoder.vocab_size, decoder.hidden
        shapes[EMBEDDING] = decoder.hidden, decoder.vocab_size
        adapter.check_fit(shapes)
        if others := adapter.loras.keys() - self._modules.keys():
            return f"LoRA on {min(others)}"
        return f"a rank over {MAX_RANK}" if adapter.rank > MAX_RANK else None

    def pack_adapter(self, adapter: Adapter) -> "PackedAdapter":
        """For an adapter with no `obstacle`. Its scale is already in `b`, so it stays float32."""
        tensors = (tensor for lora in adapter.loras.values() for tensor in (lora.a, lora.b))
        size = sum(round_up(packed_bytes(t.shape, self.tile, Format.FLOAT32), 64) for t in tensors)
        table_words = len(self._modules) * len(to_words(_NO_UPDATE))
        arena, updates = Arena(size + 8 * table_words), []
        for name, module in self._modules.items():
            if (lora := adapter.loras.get(name)) is None or not lora.rank:
                updates.append(_NO_UPDATE)
                continue
            if lora.a.ndim != 2 or lora.b.shape[1:] != (lora.rank,):
                raise AdapterError(f"the two tensors of its {name} differ in rank")
            a, b = (pack_small(t.numpy(), self.tile, arena) for t in (lora.a, lora.b))
            updates.append(Update(a, b, self.columns[module]))
        table = arena.take(table_words, "int64")
        table[:] = to_words(*updates)
        return PackedAdapter(address_of(table), size + table.nbytes, arena)


_NO_UPDATE = Update(NO_MATRIX, NO_MATRIX, 0)


class PackedAdapter(NamedTuple):
    updates: int  # the address of its table
    size_bytes: int
    arena: Arena
