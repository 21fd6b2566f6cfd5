"""A `batch.Model` whose whole step is one call into compiled code."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo
from tokenline.errors import AdapterError

from ...model import Span
from .arena import prefer_huge_pages
from .decoder import NO_WINDOW
from .program import Program, heads_of, scratch_bytes
from .tables import Limits, Tables
from .team import Team
from .tile import TILE_NAMES
from .weights import PackedAdapter, Weights

# Buffers start this large, and grow if a step needs it. Only the rows in use take up RAM.
FIRST_ROWS, FIRST_LOGIT_ROWS = 1024, 256
PIECES_PER_THREAD = 4  # of attention, so that the threads end together


class CompiledModel:
    device = torch.device("cpu")
    paged = True

    def __init__(self, weights: Weights, context_length: int, threads: int) -> None:
        decoder, tile = weights.decoder, weights.tile
        self.weights = weights
        self.info = ModelInfo(context_length=context_length, vocab_size=decoder.vocab_size)
        self.page_bytes = len(weights.blocks) * heads_of(weights).layer_bytes
        formats = " and ".join(sorted(form.value for form in weights.formats))
        self.description = (
            f"compiled model on cpu, {formats} weights, {TILE_NAMES[tile]} kernels, "
            f"{threads} thread{'s' * (threads > 1)}"
        )
        self._team = Team(threads, scratch_bytes(weights))
        fan_out = PIECES_PER_THREAD * threads / decoder.kv_heads if threads > 1 else 1
        self._tables = Tables(fan_out, shares=min(decoder.windows) == NO_WINDOW)
        self._adapters: dict[str, PackedAdapter] = {}
        self._pool = np.empty((0, self.page_bytes), np.uint8)
        self._program: Program | None = None

    def attach(self, pool: Tensor) -> None:
        pages = pool.numpy()
        if (
            pages.dtype != np.uint8
            or pages.shape[1:] != (self.page_bytes,)
            or pages.strides[1] != 1
        ):
            raise ValueError(f"the pool must be uint8 [num_pages, {self.page_bytes}]")
        prefer_huge_pages(pages)
        self._pool = pages
        self._program = Program(self.weights, self._tables, pages, FIRST_ROWS, FIRST_LOGIT_ROWS)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        if obstacle := self.weights.obstacle(adapter):
            raise AdapterError(
                f"it has {obstacle}, and with TOKENLINE_QUANTIZATION=int8 an adapter must be "
                "plain LoRA on the attention and MLP layers"
            )
        packed = self._adapters[adapter.digest] = self.weights.pack_adapter(adapter)
        return LoadedAdapter(size_bytes=packed.size_bytes, vocab_size=self.info.vocab_size)

    def unload_adapter(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        if (program := self._program) is None:
            raise RuntimeError("the model has no KV pool")
        # Held for the whole step, whatever another thread unloads.
        adapters = {span.adapter: self._adapters[span.adapter] for span in spans if span.adapter}
        limits = Limits(self.info.vocab_size, self.info.context_length, len(self._pool))
        self._tables.fill(spans, limits, {key: held.updates for key, held in adapters.items()})
        rows = sum(len(span.token_ids) for span in spans)
        logit_rows = sum(span.num_logits for span in spans)
        if rows > program.rows or logit_rows > program.logit_rows:
            sizes = max(program.rows, 2 * rows), max(program.logit_rows, 2 * logit_rows)
            program = self._program = Program(self.weights, self._tables, self._pool, *sizes)
        self._team.run(program.plan)
        return torch.from_numpy(program.logits[:logit_rows])

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in its pages."""

    def close(self) -> None:
        self._team.close()
