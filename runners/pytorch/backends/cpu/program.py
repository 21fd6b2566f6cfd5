"""Turns a graph into a plan: the kernels for each operation, in the order in which they run."""

from typing import NamedTuple

import numpy as np

from ... import ops
from ...model import CacheMemory
from . import activations, attention, experts, linear, recurrent, rowwise
from .arena import Arena
from .buffers import Buffers
from .native import NO_FLOATS, Buffer, Count, Floats, Record, Words, address_of, round_up
from .records import BLOCK_ROWS, PARTIAL_ROWS, Batch, RowBlock
from .tables import Rows, Tables
from .threads import Call, Kernel, Phase, Plan
from .tile import Layout, product_address
from .vectors import LINE_BYTES
from .weights import Layer, Weights

_NO_WINDOW = 1 << 40
_ONE = np.ones(1, np.int64)


def cache_bytes(op: ops.Op, weights: Weights) -> int:
    """What an operation keeps in a page, or in a state."""
    if isinstance(op, ops.KeyValues):
        return _heads_of(op, weights).layer_bytes
    if isinstance(op, ops.Convolution):
        return 4 * max(1, op.taps - 1) * op.width
    assert isinstance(op, ops.DeltaRule)
    return 4 * op.key_dim * op.width


def scratch_bytes(weights: Weights) -> int:
    """The most that any kernel needs, for each thread."""
    graph = weights.graph
    return max(
        4 * BLOCK_ROWS * linear.RANK_STEP,
        *(LINE_BYTES + 4 * op.width * weights.tile.columns for op in graph.all(ops.Embed)),
        *(8 * op.count for op in graph.all(ops.Experts)),
        *(8 * op.key_dim for op in graph.all(ops.DeltaRule)),
        *(
            _heads_of(op.cache, weights).scratch_bytes(op.heads // op.cache.heads)
            for op in graph.all(ops.Attention)
        ),
    )


def _heads_of(op: ops.KeyValues, weights: Weights) -> attention.Heads:
    columns = weights.tile.columns
    return attention.Heads(
        kv_heads=op.heads,
        dim=op.head_dim,
        width=round_up(op.head_dim, columns),
        columns=columns,
        size=weights.kv.dtype.itemsize,
        is_bfloat16=weights.kv.layout is Layout.BFLOAT16,
    )


class Capacity(NamedTuple):
    """The largest step that a program can run."""

    rows: int
    logit_rows: int
    vocab_size: int


class Program:
    """One forward pass, recorded once. Kernels that work row by row share a phase."""

    def __init__(
        self,
        weights: Weights,
        tables: Tables,
        memory: CacheMemory,
        offsets: dict[ops.Op, int],
        capacity: Capacity,
    ) -> None:
        graph = weights.graph
        self.capacity = capacity
        self._weights, self._tables, self._memory, self._offsets = weights, tables, memory, offsets
        self._arena = Arena()
        self._buffers = Buffers(graph, self._arena, weights.tile.columns)
        self._angles: dict[ops.Rotation, Buffer] = {}
        self._pairs: list[Rows] = []
        self._pair_tables: dict[tuple[str, int], Words] = {}
        widest = max(capacity.vocab_size, graph.head.outputs)
        self.logits = self._arena.buffer(
            capacity.logit_rows, round_up(widest, weights.tile.columns)
        )

        self._phases: list[Phase] = []
        self._joinable: Rows | None = None  # the last phase works on these rows, one by one
        for op in graph.ops:
            self._rows = tables.all_rows if op in graph.feeds_cache else tables.logit_rows
            self._add(op)
            self._buffers.finish(op)
        self.plan = Plan(self._phases)

    def _add(self, op: ops.Op) -> None:
        at, batch, vectors = self._buffers, self._rows.batch, self._weights.vectors[op]
        match op:
            case ops.Embed():
                self._add_embed(op)
            case ops.Head():
                self._add_head(op)
            case ops.Linear():
                self._add_linears(op)
            case ops.Norm():
                self._add_norm(op)
            case ops.Rope():
                self._add_rope(op)
            case ops.KeyValues():
                heads, k, v = _heads_of(op, self._weights), at[op.keys], at[op.values]
                store = attention.Store(batch, heads, k, v, self._cache(op), bool(op.window))
                self._by_row(attention.store, store)
            case ops.Attention():
                self._add_attention(op)
            case ops.Convolution():
                self._add_convolution(op)
            case ops.DeltaRule():
                self._add_delta_rule(op)
            case ops.Experts():
                self._add_experts(op)
            case ops.Activation():
                curve, y = rowwise.CURVES[op.function], self._result(op)
                self._by_row(rowwise.activate, rowwise.Activate(at[op.x], op.width, curve, y))
            case ops.Add():
                self._add_pair(rowwise.add, op, at[op.y])
            case ops.AddImageFeatures():
                features = rowwise.AddFeatures(batch, at[op.x], op.width, op.part, self._result(op))
                self._by_row(rowwise.add_features, features)
            case ops.Multiply():
                kernel = rowwise.times if op.y.width == op.width else rowwise.times_column
                self._add_pair(kernel, op, at[op.y])
            case ops.Scale():
                self._add_pair(rowwise.times, op, Buffer(vectors[0], row_bytes=0))
            case ops.PositionScale():
                factors = at.take(self.capacity.rows, 1)
                operands = rowwise.PositionFactor(batch, op.beta, op.period, factors)
                self._by_row(rowwise.position_factor, operands)
                self._add_pair(rowwise.times_column, op, factors)
            case ops.Slice(groups=1):
                at.view(op, op.x, op.start)
            case ops.Slice():
                x, stride = at[op.x].from_column(op.start), op.x.width // op.groups
                pick = rowwise.Pick(x, op.groups, stride, op.size, self._result(op))
                self._by_row(rowwise.pick, pick)
            case _:
                raise ops.NotCoveredError(f"there is no kernel for its {type(op).__name__}")

    def _add_embed(self, op: ops.Embed) -> None:
        weights = self._weights
        operands = linear.Embed(
            batch=self._rows.batch,
            table=weights.tables[op].weight,
            widen=weights.tables[op].widen,
            width=op.width,
            vocab_size=op.vocab_size,
            image_id=-1 if op.image_id is None else op.image_id,
            columns=weights.tile.columns,
            module=weights.modules[op.name].place,
            y=self._result(op),
        )
        self._by_row(linear.embed, operands)

    def _add_head(self, op: ops.Head) -> None:
        x = self._gathered(self._rows, self.capacity.logit_rows, op.x)
        logits = Buffer.of(self.logits)
        self._add_layer(
            self._weights.layers[op.name], self._rows, self.capacity.logit_rows, x, logits
        )
        if op.softcap or op.scale != 1:
            width = self.capacity.vocab_size
            self._by_row(rowwise.cap, rowwise.Cap(logits, width, op.scale, op.softcap or 0.0))

    def _add_linears(self, op: ops.Linear) -> None:
        """The first of the modules that share an input runs them all."""
        if op not in self._buffers:
            layer, rows = self._weights.layers[op.name], self.capacity.rows
            y = self._buffers.take(rows, layer.weight.panels * self._weights.tile.columns)
            for module in layer.modules:
                self._buffers.place(module.op, y, module.column)
            self._add_layer(layer, self._rows, rows, self._buffers[op.x], y)

    def _add_layer(self, layer: Layer, rows: Rows, most: int, x: Buffer, y: Buffer) -> None:
        tile, source = self._weights.tile, x
        if layer.input_order:
            source = self._buffers.take(most, layer.inputs)
            reorder = activations.Reorder(x, layer.input_order, layer.inputs, source)
            self._by_row(activations.reorder, reorder, rows)
        if form := layer.format.activations:
            converted = self._buffers.take(most, form.cells(layer.inputs))
            self._by_row(form.convert, activations.Convert(source, converted, layer.inputs), rows)
            source = converted
        base = linear.Linear(
            batch=rows.batch,
            x=source,
            weight=layer.weight,
            columns=tile.columns,
            tile_rows=tile.rows,
            bias=layer.bias,
            y=y,
        )
        self._phase(linear.linear, base, rows.count("num_blocks"), (layer.weight.panels + 1) // 2)
        adapt = linear.Adapt(
            batch=rows.batch,
            x=x,
            inputs=layer.inputs,
            columns=tile.columns,
            first_module=layer.modules[0].place,
            modules=len(layer.modules),
            y=y,
        )
        count = rows.count("num_adapter_blocks")
        self._phase(linear.adapt, adapt, count, adapt.modules, is_uneven=True)

    def _add_norm(self, op: ops.Norm) -> None:
        size = op.size or op.width
        operands = rowwise.Norm(
            batch=self._rows.batch,
            x=self._buffers[op.x],
            groups=op.width // size,
            size=size,
            gains=self._weights.vectors[op][0],
            module=self._weights.modules[op.name].place if op.name else -1,
            epsilon=op.epsilon,
            y=self._result(op),
        )
        self._by_row(rowwise.norm, operands)

    def _add_rope(self, op: ops.Rope) -> None:
        rotation, pairs = op.rotation, len(op.rotation.frequencies)
        if rotation not in self._angles:
            y = self._angles[rotation] = Buffer.of(
                self._arena.buffer(self.capacity.rows, 2 * pairs)
            )
            rows, vectors = self._tables.all_rows, self._weights.vectors[op]
            axes = NO_FLOATS if rotation.axes is None else vectors[2]
            angles = rowwise.Angles(
                rows.batch, vectors[0], vectors[1], axes, pairs, rotation.scale, y
            )
            self._by_row(rowwise.angles, angles, rows)
        operands = rowwise.Rotate(
            x=self._buffers[op.x],
            angles=self._angles[rotation],
            heads=op.width // op.head_dim,
            head_dim=op.head_dim,
            pairs=pairs,
            y=self._result(op),
        )
        self._by_row(rowwise.rotate, operands)

    def _add_attention(self, op: ops.Attention) -> None:
        weights, rows, slides = self._weights, self._rows, bool(op.cache.window)
        heads = _heads_of(op.cache, weights)
        operands = attention.Attend(
            paging=rows.paging(slides),
            heads=heads,
            group=op.heads // heads.kv_heads,
            product=product_address(weights.tile, weights.kv.layout),
            q=self._buffers[op.queries],
            scale=op.scale,
            cache=self._cache(op.cache),
            window=op.cache.window or _NO_WINDOW,
            sinks=weights.vectors[op][0] if op.sinks else NO_FLOATS,
            partials=self._buffers.take(PARTIAL_ROWS, op.heads * heads.state_cells),
            y=self._result(op),
        )
        queries = rows.paging_count(slides, "num_queries")
        self._phase(attention.attend, operands, queries, heads.kv_heads, is_uneven=True)
        self._phase(attention.merge, operands, rows.paging_count(slides, "num_splits"))

    def _add_convolution(self, op: ops.Convolution) -> None:
        operands = recurrent.Convolve(
            batch=self._rows.batch,
            x=self._buffers[op.x],
            width=op.width,
            taps=op.taps,
            weights=self._weights.vectors[op][0],
            states=self._cache(op),
            y=self._result(op),
        )
        spans, strips = self._rows.count("num_spans"), -(-op.width // recurrent.STRIP)
        self._phase(recurrent.convolve, operands, spans, strips, is_uneven=True)

    def _add_delta_rule(self, op: ops.DeltaRule) -> None:
        at, (rates, dt_bias) = self._buffers, self._weights.vectors[op]
        operands = recurrent.Delta(
            batch=self._rows.batch,
            q=at[op.queries],
            k=at[op.keys],
            v=at[op.values],
            a=at[op.a],
            b=at[op.b],
            heads=op.heads,
            group=op.heads * op.key_dim // op.keys.width,
            key_dim=op.key_dim,
            value_dim=op.value_dim,
            rates=rates,
            dt_bias=dt_bias,
            states=self._cache(op),
            y=self._result(op),
        )
        spans = self._rows.count("num_spans")
        self._phase(recurrent.delta_rule, operands, spans, op.heads, is_uneven=True)

    def _add_experts(self, op: ops.Experts) -> None:
        at, layers, most = self._buffers, self._weights.layers, self.capacity.rows * op.top_k
        pairs, route = self._route(op)
        scales = self._weights.vectors[op][0] if op.expert_scales else NO_FLOATS
        self._by_row(experts.choose, experts.Choose(route, at[op.scores], op.renormalize, scales))
        self._phase(experts.sort_pairs, route, Count(address_of(_ONE)))

        gate, inner = at.take(most, 2 * op.inner), at.take(most, op.inner)
        x, up = self._gathered(pairs, most, op.x), gate.from_column(op.inner)
        self._add_layer(layers[f"{op.name}.gate_up_proj"], pairs, most, x, gate)
        if isinstance(function := op.function, ops.ClampedSwiglu):
            clamped = experts.Clamped(gate, up, op.inner, function.alpha, function.limit, inner)
            self._by_row(experts.clamped_swiglu, clamped, pairs)
        else:
            curve, active = rowwise.CURVES[function], at.take(most, op.inner)
            self._by_row(rowwise.activate, rowwise.Activate(gate, op.inner, curve, active), pairs)
            self._by_row(rowwise.times, rowwise.Pair(active, up, op.inner, inner), pairs)
        self._add_layer(layers[f"{op.name}.down_proj"], pairs, most, inner, x)
        self._by_row(experts.mix, experts.Mix(route, x, op.width, self._result(op)))
        self._joinable = None  # it reads other rows of `x`, which a later kernel may be given

    def _route(self, op: ops.Experts) -> tuple[Rows, experts.Route]:
        """Make the batch of (row, expert) pairs for one layer.

        Layers share the tables but not the counts, because a thread that wakes late still reads
        the counts of phases that are over.
        """

        def table(name: str, words_each: int = 1) -> Words:
            size = self.capacity.rows * op.top_k * words_each
            if (name, size) not in self._pair_tables:
                self._pair_tables[name, size] = Words(address_of(self._arena.take(size, np.int64)))
            return self._pair_tables[name, size]

        self._pairs.append(pairs := Rows())
        for name in ("blocks", "adapter_blocks"):
            pairs.header[Batch._fields.index(name)] = table(name, len(RowBlock._fields))
        pairs.header[Batch._fields.index("sources")] = table("sources")
        return pairs, experts.Route(
            batch=self._rows.batch,
            pairs=pairs.batch,
            experts=op.count,
            top_k=op.top_k,
            choices=table("choices"),
            weights=Floats(table("weights")),
            places=table("places"),
        )

    def _add_pair(self, kernel: Kernel, op: ops.Op, other: Buffer) -> None:
        x = self._buffers[op.inputs[0]]
        self._by_row(kernel, rowwise.Pair(x, other, op.width, self._result(op)))

    def _gathered(self, rows: Rows, most: int, source: ops.Op) -> Buffer:
        y = self._buffers.take(most, source.width)
        self._joinable = None
        gather = rowwise.Gather(rows.batch, self._buffers[source], source.width, y)
        self._by_row(rowwise.gather, gather, rows)
        return y

    def _result(self, op: ops.Op) -> Buffer:
        return self._buffers.place(op, self._buffers.take(self.capacity.rows, op.width))

    def _cache(self, op: ops.Op) -> Buffer:
        """A row is a page or a state, from this operation's part on."""
        pool = self._memory.states
        if isinstance(op, ops.KeyValues):
            pool = self._memory.window_pages if op.window else self._memory.pages
        return Buffer(pool.data_ptr() + self._offsets[op], pool.stride(0))

    def _by_row(self, kernel: Kernel, operands: Record, rows: Rows | None = None) -> None:
        rows = rows or self._rows
        if rows is not self._joinable:
            self._phases.append(Phase([], rows.count("num_rows")))
            self._joinable = rows
        self._phases[-1].calls.append(Call(kernel, operands))

    def _phase(
        self,
        kernel: Kernel,
        operands: Record,
        units: Count,
        times: int = 1,
        is_uneven: bool = False,
    ) -> None:
        self._phases.append(Phase([Call(kernel, operands)], units, times, is_uneven))
        self._joinable = None
