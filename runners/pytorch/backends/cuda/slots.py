"""Adapters on the device: plain LoRA in stacked slots at fixed addresses, the rest as patches."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch

from ...lora.patch import Patch
from .kernels.lora import MAX_ADAPTER_SLOTS, SLOT_RANK, Stack
from .transfer import upload_into
from .weights import Projection


class DeviceAdapter(NamedTuple):
    """An adapter's patches by module, parted by whether slots can hold them."""

    plain: Mapping[str, Patch]
    others: Mapping[str, Patch]
    num_slots: int
    vocab_size: int


def slot_bytes(projections: Sequence[Projection]) -> int:
    return SLOT_RANK * sum(
        (len(each.layers) * each.weight.shape[1] + each.bounds[-1]) * each.weight.itemsize
        for each in projections
    )


class AdapterSlots:
    """Assigns slots to the adapters of each step, and evicts the least recently used.

    Only `split` may be called from another thread. Slots are filled on the stream that steps run
    on, so a step that is still running keeps what it was given.
    """

    def __init__(self, projections: Sequence[Projection], count: int) -> None:
        self.count = count
        self.stacks: dict[Projection, Stack] = {}
        self._places: dict[str, tuple[Stack, int, slice]] = {}  # by module
        self._free = list(range(count))
        self._held: OrderedDict[str | None, list[int]] = OrderedDict()
        like = projections[0].weight
        self._dtype = like.dtype
        num_layers = sum(len(each.layers) for each in projections)
        self._used = like.new_zeros((count, num_layers), dtype=torch.int32)
        for each in projections if count else ():
            layers, unit = len(each.layers), math.gcd(16, *each.bounds)
            stack = self.stacks[each] = Stack(
                a=like.new_zeros(count, layers, SLOT_RANK, each.weight.shape[1]),
                b=like.new_zeros(count, each.bounds[-1], SLOT_RANK),
                used=self._used[:, len(self._places) :][:, :layers],
                bounds=self._used.new_tensor([bound // unit for bound in each.bounds]),
                unit=unit,
                widest=max(op.outputs for op in each.layers),
            )
            for index, (start, end) in enumerate(itertools.pairwise(each.bounds)):
                self._places[each.layers[index].name] = stack, index, slice(start, end)

    def split(self, patches: Mapping[str, Patch], vocab_size: int) -> DeviceAdapter:
        plain = {name: patch for name, patch in patches.items() if self._can_hold(name, patch)}
        others = {name: patch for name, patch in patches.items() if name not in plain}
        rank = max((len(patch.b) for patch in plain.values() if patch.b is not None), default=0)
        return DeviceAdapter(plain, others, -(-rank // SLOT_RANK), vocab_size)

    def _can_hold(self, module: str, patch: Patch) -> bool:
        given = {field.name for field in fields(patch) if getattr(patch, field.name) is not None}
        if module not in self._places or given != {"a", "b"}:
            return False
        assert patch.a is not None and patch.b is not None
        largest = float(torch.maximum(patch.a.abs().max(), patch.b.abs().max()))
        fits = len(patch.b) <= SLOT_RANK * min(self.count, MAX_ADAPTER_SLOTS)
        return fits and largest <= torch.finfo(self._dtype).max

    def assign(self, adapters: Mapping[str | None, DeviceAdapter]) -> dict[str | None, list[int]]:
        """Give slots to as many of a step's adapters as fit. Those that have some keep them."""
        for digest, adapter in adapters.items():
            if digest in self._held:
                self._held.move_to_end(digest)
            elif adapter.num_slots and self._make_room(adapter.num_slots, adapters):
                slots = self._free[: adapter.num_slots]
                for index, slot in enumerate(slots):
                    self._fill(slot, adapter.plain, index * SLOT_RANK)
                self._held[digest], self._free = slots, self._free[len(slots) :]
        return {digest: self._held[digest] for digest in adapters if digest in self._held}

    def forget(self, digest: str | None) -> None:
        self._free += self._held.pop(digest, [])

    def _make_room(self, wanted: int, in_use: Collection[str | None]) -> bool:
        idle = [digest for digest in self._held if digest not in in_use]
        if len(self._free) + sum(len(self._held[digest]) for digest in idle) < wanted:
            return False
        while len(self._free) < wanted:
            self.forget(idle.pop(0))
        return True

    def _fill(self, slot: int, patches: Mapping[str, Patch], first_rank: int) -> None:
        used = np.zeros(len(self._places), dtype=np.int32)
        ranks = slice(first_rank, first_rank + SLOT_RANK)
        for column, (module, (stack, layer, outputs)) in enumerate(self._places.items()):
            patch = patches.get(module)
            if patch is None or patch.a is None or patch.b is None or len(patch.b) <= first_rank:
                continue
            a, b, rank = stack.a[slot, layer], stack.b[slot, outputs], len(patch.b[ranks])
            if rank < SLOT_RANK:
                a.zero_()
                b.zero_()
            a[:rank].copy_(patch.a[:, ranks].T)
            b[:, :rank].copy_(patch.b[ranks].T)
            used[column] = 1
        upload_into(self._used[slot], used)
