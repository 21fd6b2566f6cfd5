"""A graph's tensors, packed for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ... import ops
from ...checkpoints import Checkpoint
from ...graph import Graph
from .arena import Arena
from .formats import Precision, WeightFormat, exact_format
from .matrix import Matrix
from .native import NO_FLOATS, Floats, round_up
from .tile import Tile


class Module(NamedTuple):
    """Something that an adapter may change."""

    op: ops.Op
    place: int  # in an adapter's table
    column: int  # where its output starts, among those that share its input


class Layer(NamedTuple):
    """Linear modules that share an input, stacked; or one module of every expert."""

    weight: Matrix
    format: WeightFormat
    bias: Floats
    inputs: int
    modules: Sequence[Module]


class Weights:
    """Laid out in the order of use, so that prefetching runs on from one layer into the next."""

    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, tile: Tile, precision: Precision
    ) -> None:
        self.graph, self.checkpoint, self.tile, self.precision = graph, checkpoint, tile, precision
        self.modules: dict[str, Module] = {}
        self.layers: dict[str, Layer] = {}  # by the name of each of its modules
        self.tables: dict[ops.Embed, Matrix] = {}
        self.vectors: dict[ops.Op, tuple[Floats, ...]] = {}
        self._arena = Arena()
        # A rounded score would now and then choose another expert.
        self._routers = {op.scores for op in graph.all(ops.Experts)}

        siblings: dict[object, list[ops.Linear]] = {}
        for linear in graph.all(ops.Linear):
            siblings.setdefault(self._kin(linear), []).append(linear)
        for op in graph.ops:
            if isinstance(op, ops.Linear) and op.name not in self.layers:
                self._pack_linears(siblings[self._kin(op)])
            elif isinstance(op, ops.Experts):
                self._pack_experts(op, f"{op.name}.gate_up_proj")
                self._pack_experts(op, f"{op.name}.down_proj")
            elif isinstance(op, ops.Embed | ops.Norm) and op.name:
                self._add_module(op.name, op)
            self.vectors[op] = tuple(map(self._arena.vector, self._vectors_of(op)))
        for embed in graph.all(ops.Embed):
            self.tables[embed] = self._pack_table(embed)

    def _kin(self, op: ops.Linear) -> object:
        """Linear layers run as one if this is the same."""
        if op is self.graph.head:
            return op
        return op.x, op in self.graph.feeds_cache, op in self._routers

    def _add_module(self, name: str, op: ops.Op, column: int = 0) -> Module:
        return self.modules.setdefault(name, Module(op, len(self.modules), column))

    def _read(self, name: str) -> NDArray[np.float32]:
        return self.checkpoint[name].float().numpy()

    def _pack_linears(self, group: Sequence[ops.Linear]) -> None:
        parts = [self.checkpoint[f"{op.name}.weight"] for op in group]
        modules = []
        biases: list[NDArray[np.float32]] = []
        for op in group:
            modules.append(self._add_module(op.name, op, column=sum(map(len, biases))))
            biases.append(np.zeros(round_up(op.outputs, self.tile.columns), np.float32))
            if op.bias:
                biases[-1][: op.outputs] = self._read(f"{op.name}.bias")
        has_bias = any(op.bias for op in group)
        bias = self._arena.vector(np.concatenate(biases)) if has_bias else NO_FLOATS
        form = exact_format(parts) if group[0] in self._routers else self._format(parts)
        layer = Layer(
            form.pack(parts, self.tile, self._arena), form, bias, group[0].x.width, modules
        )
        self.layers |= {op.name: layer for op in group}

    def _pack_experts(self, op: ops.Experts, name: str) -> None:
        parts = [self.checkpoint.expert(name, index) for index in range(op.count)]
        outputs, inputs = parts[0].shape
        bias = NO_FLOATS
        if op.bias:
            padding = (0, 0), (0, -outputs % self.tile.columns)
            bias = self._arena.vector(np.pad(self._read(f"{name}_bias"), padding))
        form = self._format(parts)
        stack = form.pack(parts, self.tile, self._arena)
        one = stack._replace(panels=stack.panels // op.count)
        self.layers[name] = Layer(one, form, bias, inputs, [self._add_module(name, op)])

    def _format(self, parts: Sequence[Tensor]) -> WeightFormat:
        return self.precision.weights or exact_format(parts)

    def _pack_table(self, op: ops.Embed) -> Matrix:
        head = self.graph.head
        if self.checkpoint.is_tied and head.tied_to == op.name and not self.precision.weights:
            return self.layers[head.name].weight
        table = [self.checkpoint[f"{op.name}.weight"]]
        return exact_format(table).pack(table, self.tile, self._arena)

    def _vectors_of(self, op: ops.Op) -> list[NDArray[np.float32]]:
        """The small tensors of an operation, in the form that its kernel reads."""
        match op:
            case ops.Norm(name=None):
                return [np.ones(op.size or op.width, np.float32)]
            case ops.Norm():
                return [self._read(f"{op.name}.weight") + np.float32(op.offset)]
            case ops.Rope(rotation=rotation):
                short, long = rotation.frequencies, rotation.long_frequencies
                return [short.numpy(), (short if long is None else long).numpy()]
            case ops.Scale():
                factors = np.full(op.width, op.factor, np.float32)
                return [factors * self._read(op.tensor) if op.tensor else factors]
            case ops.Convolution():
                bias = self._read(f"{op.name}.bias") if op.bias else np.zeros(op.width, np.float32)
                return [np.vstack([self._read(f"{op.name}.weight")[:, 0].T, bias])]
            case ops.DeltaRule():
                return [np.exp(self._read(f"{op.name}.A_log")), self._read(f"{op.name}.dt_bias")]
            case ops.Attention(sinks=str(name)) | ops.Experts(expert_scales=str(name)):
                return [self._read(name)]
        return []
