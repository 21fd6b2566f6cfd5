"""The layout inside a page and a state: each operation's part, as a view of the pools."""

import math

import torch
from torch import Tensor

from ... import ops
from ...graph import Graph
from ...model import PAGE_TOKENS, CacheMemory


class CacheViews:
    """Gives each operation a typed view of its part of the pages or the states.

    Keys and values have the model's dtype. States are float32.
    """

    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.spec, self._offsets = graph.lay_out_cache(self._bytes)
        self.memory: CacheMemory | None = None
        self.views: dict[ops.Op, Tensor] = {}  # [pages or slots, *the operation's shape]

    def attach(self, memory: CacheMemory) -> None:
        self.memory = memory
        for op, offset in self._offsets.items():
            pool = memory.states
            if isinstance(op, ops.KeyValues):
                pool = memory.window_pages if op.window else memory.pages
            shape, dtype = self._part(op)
            if size := self._bytes(op):
                self.views[op] = pool[:, offset : offset + size].view(dtype).unflatten(1, shape)

    def _part(self, op: ops.Op) -> tuple[tuple[int, ...], torch.dtype]:
        if isinstance(op, ops.KeyValues):
            return (2, PAGE_TOKENS, op.heads, op.head_dim), self._dtype
        if isinstance(op, ops.DeltaRule):
            return (op.heads, op.key_dim, op.value_dim), torch.float32
        assert isinstance(op, ops.Convolution)
        return (op.taps - 1, op.width), torch.float32

    def _bytes(self, op: ops.Op) -> int:
        shape, dtype = self._part(op)
        return math.prod(shape) * dtype.itemsize
