"""A `Model` whose whole step is one call into compiled code."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

from ... import ops
from ...lora import fit_graph
from ...model import CacheMemory, Span
from .activations import INT8_ROWS
from .adapters import PackedAdapter
from .arena import prefer_huge_pages, return_freed_memory
from .cache import cpu_features
from .formats import BFLOAT16_PAIRS
from .program import Capacity, Program, cache_bytes, scratch_bytes
from .span_checks import Limits
from .tables import Tables, Variant
from .threads import ThreadPool
from .vectors import TILE_NAMES, byte_dot_name
from .weights import Weights

# Buffers start this large, and grow if a step needs it. Only the rows in use take up RAM.
FIRST_ROWS, FIRST_LOGIT_ROWS = 1024, 256
PIECES_PER_THREAD = 4  # of attention, so that the threads end together


class CompiledModel:
    """Runs a graph on the CPU's kernels. `close` ends its threads."""

    device = torch.device("cpu")
    paged = True

    def __init__(self, weights: Weights, context_length: int, threads: int) -> None:
        graph = weights.graph
        self.weights = weights
        self.info = ModelInfo(context_length=context_length, vocab_size=graph.head.outputs)
        self.cache, self._offsets = graph.lay_out_cache(lambda op: cache_bytes(op, weights))
        self.description = _describe(weights, threads)
        self._threads = ThreadPool(threads, scratch_bytes(weights))
        kv_heads = min((op.heads for op in graph.all(ops.KeyValues)), default=1)
        fan_out = PIECES_PER_THREAD * threads / kv_heads if threads > 1 else 1
        self._tables = Tables(self.cache, fan_out)
        self._adapters: dict[str, PackedAdapter] = {}
        self._program: Program | None = None

    def attach(self, memory: CacheMemory) -> None:
        sizes = self.cache.page_bytes, self.cache.window_page_bytes, self.cache.state_bytes
        for pool, size in zip(memory, sizes, strict=True):
            if not size:
                continue
            if pool.dtype != torch.uint8 or pool.shape[1:] != (size,) or pool.stride(1) != 1:
                raise ValueError(f"a pool must be uint8 [count, {size}]")
            prefer_huge_pages(pool.numpy())
        self._memory = memory
        self._limits = Limits(
            context_length=self.info.context_length,
            num_pages=len(memory.pages),
            num_window_pages=len(memory.window_pages),
            num_states=len(memory.states),
            image_width=self.weights.graph.image_width,
        )
        self._record(Capacity(FIRST_ROWS, FIRST_LOGIT_ROWS, self.info.vocab_size))

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        patches, vocab_size = fit_graph(adapter, self.weights.graph, self.weights.checkpoint)
        packed = self._adapters[adapter.digest] = PackedAdapter(patches, vocab_size, self.weights)
        if adapter.extras:  # fitting those reads the base model's weights
            del patches
            return_freed_memory()
        return LoadedAdapter(size_bytes=packed.size_bytes, vocab_size=vocab_size)

    def unload_adapter(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        if (program := self._program) is None:
            raise RuntimeError("the model has no cache memory")
        # Held for the whole step, whatever another thread unloads.
        adapters = {span.adapter: self._adapters[span.adapter] for span in spans if span.adapter}
        variants: dict[str | None, Variant] = {key: held.variant for key, held in adapters.items()}
        variants[None] = Variant(self.info.vocab_size)
        order = self._tables.fill(spans, self._limits, variants)
        sizes = [variants[span.adapter].vocab_size for span in spans]
        rows = sum(len(span.token_ids) for span in spans)
        logit_rows = sum(span.num_logits for span in spans)
        width, has = max(sizes, default=0), program.capacity
        if rows > has.rows or logit_rows > has.logit_rows or width > has.vocab_size:
            wanted = Capacity(2 * rows, 2 * logit_rows, width)
            program = self._record(Capacity(*map(max, has, wanted)))
        self._threads.run(program.plan)

        logits = program.logits[slice(logit_rows) if order is None else order, :width]
        row = 0
        for span, size in zip(spans, sizes, strict=True):
            if size < width:
                logits[row : row + span.num_logits, size:] = -np.inf
            row += span.num_logits
        return torch.from_numpy(logits)

    def release(self, sequence_id: int) -> None:
        """All that a sequence keeps is in the cache memory."""

    def close(self) -> None:
        self._threads.close()

    def _record(self, capacity: Capacity) -> Program:
        self._program = Program(self.weights, self._tables, self._memory, self._offsets, capacity)
        return self._program


def _describe(weights: Weights, threads: int) -> str:
    formats = " and ".join(sorted({form.name for form in weights.formats}))
    dots = {
        byte_dot_name(weights.tile, cpu_features())
        for f in weights.formats
        if f.activations is INT8_ROWS
    }
    dots |= {"vdpbf16ps"} if BFLOAT16_PAIRS in weights.formats else set()
    kernels = " with ".join([f"{TILE_NAMES[weights.tile]} kernels", *sorted(filter(None, dots))])
    return (
        f"compiled model on cpu, {formats} weights, {weights.kv.name} KV, {kernels}, "
        f"{threads} thread{'s' * (threads > 1)}"
    )
