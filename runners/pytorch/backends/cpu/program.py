"""One forward pass as a plan of kernels, and the buffers that pass between them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arena import Arena
from .attention import Attend, Heads, Store, attend, merge, rotate_and_store
from .decoder import FUSED, HEAD_NORMS, NORMS
from .linear import MAX_RANK, Adapt, Linear, adapt, linear
from .native import Buffer, round_up
from .rowwise import Angles, Embed, Norm, Quantize, Swiglu, angles, embed, norm, quantize, swiglu
from .tables import BLOCK_ROWS, PARTIAL_ROWS, Tables
from .team import Kernel, Phase, Plan
from .tile import LINE_BYTES, product_address
from .weights import Block, Fused, Weights


def heads_of(weights: Weights) -> Heads:
    decoder, columns = weights.decoder, weights.tile.columns
    group, width = decoder.heads // decoder.kv_heads, round_up(decoder.head_dim, columns)
    size = (
        2 if weights.is_int8 else 4
    )  # beside 8-bit weights, float16 keys lose nothing that counts
    return Heads(decoder.kv_heads, group, decoder.head_dim, width, columns, size)


def scratch_bytes(weights: Weights) -> int:
    """The most that any kernel needs, per thread."""
    embedding = LINE_BYTES + 4 * weights.decoder.hidden * weights.tile.columns
    return max(embedding, 4 * BLOCK_ROWS * MAX_RANK, heads_of(weights).scratch_bytes)


class Program:
    """Good for any step of up to `rows` rows and `logit_rows` rows of logits."""

    def __init__(
        self, weights: Weights, tables: Tables, pool: NDArray[Any], rows: int, logit_rows: int
    ) -> None:
        self.rows, self.logit_rows = rows, logit_rows
        decoder, tile = weights.decoder, weights.tile
        self._weights, self._tables, self._pool = weights, tables, pool
        self._heads = heads_of(weights)
        self._arena = Arena()

        def buffer(width: int, rows: int = rows) -> NDArray[np.float32]:
            return self._arena.buffer(rows, round_up(width, tile.columns))

        def outputs(key: str) -> list[Buffer]:
            """Each module's columns of a fused layer's output."""
            whole = buffer(weights.blocks[0].linears[key].weight.panels * tile.columns)
            return [Buffer.of(whole[:, weights.columns[module] :]) for module in FUSED[key]]

        widths = decoder.hidden, decoder.heads * decoder.head_dim, decoder.intermediate
        self._x, self._normed = Buffer.of(buffer(decoder.hidden)), Buffer.of(buffer(decoder.hidden))
        self._mixed, self._activated = (Buffer.of(buffer(width)) for width in widths[1:])
        self._qkv, self._gate_up = outputs("qkv"), outputs("gate_up")
        self._quantized = Buffer.of(buffer(max(widths) // 2 + 2))
        self._angles = Buffer.of(buffer(decoder.head_dim))
        self._partials = Buffer.of(buffer(self._heads.state_cells, PARTIAL_ROWS))
        logits = buffer(decoder.vocab_size, logit_rows)
        self.logits = logits[:, : decoder.vocab_size]

        self.phases: list[Phase] = []
        self._batch = batch = tables.all_rows  # the rows that the phases now being added run on
        self._by_row(embed, Embed(batch, weights.embedding, tile.columns, self._x))
        rope = weights.frequencies, decoder.head_dim // 2, decoder.rope_scale
        self._by_row(angles, Angles(batch, *rope, self._angles))
        for layer, block in enumerate(weights.blocks):
            cache = Buffer.of(pool[:, layer * self._heads.layer_bytes :])
            self._add_keys(block, cache)
            if block is weights.blocks[-1]:  # other rows only had to leave their keys and values
                self._batch = tables.logit_rows
            self._add_attention(block, cache, decoder.windows[layer])
            self._add_mlp(block)
        self._add_norm(weights.last_gains, gathers=self._batch)
        self._add_linear(self._normed, weights.head, Buffer.of(logits))
        self.plan = Plan(self.phases)

    def _add_keys(self, block: Block, cache: Buffer) -> None:
        self._add_norm(block.gains[NORMS[0]])
        q, k, v = self._qkv
        self._add_linear(self._normed, block.linears["qkv"], q)
        q_gains, k_gains = (block.gains[name] for name in HEAD_NORMS)
        norms = q_gains, k_gains, self._weights.decoder.epsilon
        store = Store(self._batch, self._heads, q, k, v, *norms, self._angles, cache)
        self._by_row(rotate_and_store, store)

    def _add_attention(self, block: Block, cache: Buffer, window: int) -> None:
        heads, product = self._heads, product_address(self._weights.tile, self._heads.form)
        operands = Attend(
            self._batch, heads, product, self._qkv[0], cache, window, self._partials, self._mixed
        )
        self.phases += [
            Phase(attend, operands, self._count("num_queries"), heads.kv_heads, is_uneven=True),
            Phase(merge, operands, self._count("num_splits")),
        ]
        self._add_linear(self._mixed, block.linears["out"], self._x, add=True)

    def _add_mlp(self, block: Block) -> None:
        self._add_norm(block.gains[NORMS[1]])
        gate, up = self._gate_up
        self._add_linear(self._normed, block.linears["gate_up"], gate)
        self._by_row(swiglu, Swiglu(gate, up, self._activated, self._weights.decoder.intermediate))
        self._add_linear(self._activated, block.linears["down"], self._x, add=True)

    def _add_norm(self, gains: int, gathers: int = 0) -> None:
        decoder = self._weights.decoder
        operands = Norm(self._x, self._normed, decoder.hidden, gains, decoder.epsilon, gathers)
        self._by_row(norm, operands)

    def _add_linear(self, x: Buffer, layer: Fused, y: Buffer, add: bool = False) -> None:
        tile, source = self._weights.tile, x
        if self._weights.is_int8:
            source = self._quantized
            self._by_row(quantize, Quantize(x, source, layer.inputs))
        base = Linear(
            self._batch, source, layer.weight, tile.columns, tile.rows, layer.bias, y, add
        )
        lora = Adapt(self._batch, x, layer.first_module, layer.modules, y)
        self.phases += [
            Phase(linear, base, self._count("num_blocks"), (layer.weight.panels + 1) // 2),
            Phase(adapt, lora, self._count("num_adapter_rows"), layer.modules, is_uneven=True),
        ]

    def _by_row(self, kernel: Kernel, operands: tuple[Any, ...]) -> None:
        self.phases.append(Phase(kernel, operands, self._count("num_rows")))

    def _count(self, field: str) -> int:
        return self._tables.count(self._batch, field)
