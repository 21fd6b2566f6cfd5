"""A graph's tensors, packed for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ops
from ...checkpoints import Checkpoint, Weight
from ...checkpoints.blocks import Quantized
from ...graph import Graph
from .arena import Arena
from .formats import BFLOAT16_PAIRS, FLOAT16, FLOAT32, FloatFormat, WeightFormat, exact_format
from .matrix import Matrix
from .native import NO_FLOATS, Floats, Widen, Words, address_of, round_up
from .precision import Precision, is_stored_alike
from .vectors import Tile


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
    input_order: Words  # 0, unless the weight's columns are stored in another order


class EmbeddingTable(NamedTuple):
    """An embedding's weights, in panels like those of a linear layer."""

    weight: Matrix
    widen: Widen


class Weights:
    """All of a model's tensors, in the formats that the kernels read.

    They lie in the order of use, so that prefetching runs on from one layer into the next.
    """

    def __init__(
        self, graph: Graph, checkpoint: Checkpoint, tile: Tile, precision: Precision
    ) -> None:
        self.graph, self.checkpoint, self.tile, self.precision = graph, checkpoint, tile, precision
        self.modules: dict[str, Module] = {}
        self.layers: dict[str, Layer] = {}  # by the name of each of its modules
        self.tables: dict[ops.Embed, EmbeddingTable] = {}
        self.vectors: dict[ops.Op, tuple[Floats, ...]] = {}
        self._arena = Arena()

        siblings: dict[object, list[ops.Linear]] = {}
        for linear in graph.all(ops.Linear):
            siblings.setdefault(self._fusion_key(linear), []).append(linear)
        for op in graph.ops:
            if isinstance(op, ops.Linear) and op.name not in self.layers:
                self._pack_linears(siblings[self._fusion_key(op)])
            elif isinstance(op, ops.Experts):
                self._pack_experts(op, f"{op.name}.gate_up_proj")
                self._pack_experts(op, f"{op.name}.down_proj")
            elif isinstance(op, ops.Embed | ops.Norm) and op.name:
                self._add_module(op.name, op)
            self.vectors[op] = tuple(map(self._arena.vector, self._vectors_of(op)))
        for embed in graph.all(ops.Embed):
            self.tables[embed] = self._pack_table(embed)

        self.formats = {layer.format for layer in self.layers.values()}
        self.rounds_rows = any(form.activations for form in self.formats)
        # Beside rounded rows or weights, 16-bit keys and adapters lose nothing that counts.
        self.is_rounded = self.rounds_rows or precision.floats is not None
        self.kv = precision.kv or (FLOAT16 if self.is_rounded else FLOAT32)

    def _fusion_key(self, op: ops.Linear) -> object:
        """Linear layers with equal keys are stacked, and run as one product."""
        if op is self.graph.head:
            return op
        return op.x, op in self.graph.feeds_cache, op in self.graph.routers

    def _add_module(self, name: str, op: ops.Op, column: int = 0) -> Module:
        return self.modules.setdefault(name, Module(op, len(self.modules), column))

    def _read(self, name: str) -> NDArray[np.float32]:
        return self.checkpoint[name].float().numpy()

    def _pack_linears(self, group: Sequence[ops.Linear]) -> None:
        """A file may store some of them in another type, and those are a layer of their own."""
        left = {op: self.checkpoint.stored(f"{op.name}.weight") for op in group}
        while left:
            first = next(iter(left.values()))
            alike = [op for op, weight in left.items() if is_stored_alike(first, weight)]
            self._pack_layer(alike, [left.pop(op) for op in alike])

    def _pack_layer(self, group: Sequence[ops.Linear], parts: Sequence[Weight]) -> None:
        modules = []
        biases: list[NDArray[np.float32]] = []
        for op in group:
            modules.append(self._add_module(op.name, op, column=sum(map(len, biases))))
            biases.append(np.zeros(round_up(op.outputs, self.tile.columns), np.float32))
            if op.bias:
                biases[-1][: op.outputs] = self._read(f"{op.name}.bias")
        has_bias = any(op.bias for op in group)
        bias = self._arena.vector(np.concatenate(biases)) if has_bias else NO_FLOATS
        is_router = group[0] in self.graph.routers
        form = exact_format(parts) if is_router else self.precision.format_for(parts)
        weight, order = form.pack(parts, self.tile, self._arena), self._input_order(parts[0], form)
        layer = Layer(weight, form, bias, group[0].x.width, modules, order)
        self.layers |= {op.name: layer for op in group}

    def _pack_experts(self, op: ops.Experts, name: str) -> None:
        parts = [self.checkpoint.stored_expert(name, index) for index in range(op.count)]
        outputs, inputs = parts[0].shape
        bias = NO_FLOATS
        if op.bias:
            padding = (0, 0), (0, -outputs % self.tile.columns)
            bias = self._arena.vector(np.pad(self._read(f"{name}_bias"), padding))
        form = self.precision.format_for(parts)
        stack = form.pack(parts, self.tile, self._arena)
        one = stack._replace(panels=stack.panels // op.count)
        modules, order = [self._add_module(name, op)], self._input_order(parts[0], form)
        self.layers[name] = Layer(one, form, bias, inputs, modules, order)

    def _input_order(self, weight: Weight, form: WeightFormat) -> Words:
        is_widened = isinstance(form, FloatFormat)  # which puts the columns back in order
        if is_widened or not isinstance(weight, Quantized) or weight.input_order is None:
            return Words(0)
        order = self._arena.take(weight.shape[1], np.int64)
        order[:] = weight.input_order.numpy()
        return Words(address_of(order))

    def _pack_table(self, op: ops.Embed) -> EmbeddingTable:
        head = self.layers[self.graph.head.name]
        is_tied = self.checkpoint.is_tied and self.graph.head.tied_to == op.name
        if is_tied and head.format is not BFLOAT16_PAIRS and not head.input_order:
            return EmbeddingTable(head.weight, head.format.widen(self.tile))
        table = self.checkpoint.stored(f"{op.name}.weight")
        is_reordered = isinstance(table, Quantized) and table.input_order is not None
        form = exact_format([table]) if is_reordered else Precision().format_for([table])
        return EmbeddingTable(form.pack([table], self.tile, self._arena), form.widen(self.tile))

    def _vectors_of(self, op: ops.Op) -> list[NDArray[np.float32]]:
        """The small tensors of an operation, in the form that its kernel reads."""
        match op:
            case ops.Norm(name=None):
                return [np.ones(op.size or op.width, np.float32)]
            case ops.Norm():
                return [self._read(f"{op.name}.weight") + np.float32(op.offset)]
            case ops.Rope(rotation=rotation):
                short, long = rotation.frequencies, rotation.long_frequencies
                axes = [] if rotation.axes is None else [rotation.axes.float().numpy()]
                return [short.numpy(), (short if long is None else long).numpy(), *axes]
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
