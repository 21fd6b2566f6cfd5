"""A `Model` that runs a graph's operations one after another."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo

from ...checkpoints import Checkpoint
from ...graph import Graph
from ...lora import fit_graph, size_bytes
from ...model import PAGE_TOKENS, CacheMemory, Span
from ...ops import Op
from .attention import to_device, without_cudnn_attention
from .cache import CacheViews
from .operations import ReferenceOperations
from .rows import FittedAdapter, StepRows
from .weights import CheckpointWeights, DeviceWeights, WeightSource


class ReferenceModel:
    """Serves a graph with PyTorch's own operations, on one device and in one dtype."""

    paged = True

    def __init__(
        self,
        graph: Graph,
        checkpoint: Checkpoint,
        context_length: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.info = ModelInfo(context_length=context_length, vocab_size=graph.head.outputs)
        self.description = f"reference model on {device}, {str(dtype).removeprefix('torch.')}"
        self.device = device
        self._graph, self._checkpoint, self._dtype = graph, checkpoint, dtype
        self._weights = DeviceWeights(graph, checkpoint, device, dtype)
        self._interpreter = _Interpreter(graph, self._weights)
        self.cache = self._interpreter.cache.spec
        self._adapters: dict[str | None, FittedAdapter] = {
            None: FittedAdapter({}, self.info.vocab_size)
        }

    def attach(self, memory: CacheMemory) -> None:
        self._interpreter.cache.attach(memory)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        patches, vocab_size = fit_graph(
            adapter, self._graph, self._checkpoint, self.device, self._dtype
        )
        self._adapters[adapter.digest] = FittedAdapter(patches, vocab_size)
        return LoadedAdapter(size_bytes=size_bytes(patches), vocab_size=vocab_size)

    def unload_adapter(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        # Held for the whole step, whatever another thread unloads.
        adapters = {span.adapter: self._adapters[span.adapter] for span in spans}
        # An adapter runs on neighbouring rows, so its spans are put together.
        rank = {digest: index for index, digest in enumerate(adapters)}
        order = sorted(range(len(spans)), key=lambda index: rank[spans[index].adapter])
        logits = self._interpreter.run([spans[index] for index in order], adapters)
        if order == sorted(order):
            return logits
        parts = dict(zip(order, logits.split([spans[i].num_logits for i in order]), strict=True))
        return torch.cat([parts[index] for index in range(len(spans))])

    def plain_logits(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """Run whole sequences in one pass, on this device and in this dtype, for the self-check.

        A float32 pass would not do. In 16 bits, rounding alone sends some tokens to other experts.
        """
        return logits_in_one_pass(self._graph, self._weights, sequences)

    def release(self, sequence_id: int) -> None:
        """All of a sequence's state is in the memory that the scheduler gave it."""

    def close(self) -> None:
        """The weights go with the last reference to the model."""


def plain_logits(
    graph: Graph, checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Return float32 [len(ids), vocab] for each sequence, from a pass that keeps no weight."""
    return logits_in_one_pass(graph, CheckpointWeights(checkpoint), sequences)


def logits_in_one_pass(
    graph: Graph, weights: WeightSource, sequences: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Return [len(ids), vocab] for each sequence, with caches of their own."""
    interpreter = _Interpreter(graph, weights)
    spec = interpreter.cache.spec
    spans, used = [], 0
    for index, ids in enumerate(sequences):
        pages = range(used, used + math.ceil(len(ids) / PAGE_TOKENS))
        used = pages.stop
        is_long = spec.rope_switch is not None and len(ids) > spec.rope_switch
        spans.append(
            Span(index, ids, 0, pages, len(ids), window_pages=pages, state=index, is_long=is_long)
        )
    shapes = (used, spec.page_bytes), (used, spec.window_page_bytes), (len(spans), spec.state_bytes)
    pools = (torch.empty(shape, dtype=torch.uint8, device=weights.device) for shape in shapes)
    interpreter.cache.attach(CacheMemory(*pools))
    logits = interpreter.run(spans, {None: FittedAdapter({}, graph.head.outputs)})
    return list(logits.split([len(ids) for ids in sequences]))


class _Interpreter:
    """Runs a graph: what the caches need for all tokens, the rest only where logits are wanted."""

    def __init__(self, graph: Graph, weights: WeightSource) -> None:
        self.cache = CacheViews(graph, weights.dtype)
        self._head, self._weights = graph.head, weights
        ordered = sorted(graph.ops, key=lambda op: op not in graph.feeds_cache)
        last_use = {each: op for op in ordered for each in op.inputs}
        # Each operation, its inputs, and those of them that nothing reads after it.
        steps = [(op, op.inputs, {x for x in op.inputs if last_use[x] is op}) for op in ordered]
        self._for_cache = steps[: len(graph.feeds_cache)]
        self._for_logits = steps[len(graph.feeds_cache) :]

    @torch.inference_mode()
    @without_cudnn_attention()
    def run(self, spans: Sequence[Span], adapters: Mapping[str | None, FittedAdapter]) -> Tensor:
        if (memory := self.cache.memory) is None:
            raise RuntimeError("the model has no cache memory")
        device = self._weights.device
        rows = StepRows(spans, adapters, device)
        for has_window, pool in ((False, memory.pages), (True, memory.window_pages)):
            if pool.numel():
                pool.index_fill_(0, rows.paged(has_window).new_pages, 0)
        results: dict[Op, Tensor] = {}
        self._walk(self._for_cache, rows, results)

        ends = itertools.accumulate(len(span.token_ids) for span in spans)
        wanted = [
            row
            for span, end in zip(spans, ends, strict=True)
            for row in range(end - span.num_logits, end)
        ]
        if not wanted:
            return torch.empty(0, self._head.outputs, device=device)
        if len(wanted) < len(rows.ids):
            index = to_device(wanted, device)
            results = {op: result[index] for op, result in results.items()}
            rows = StepRows([_tail(span) for span in spans if span.num_logits], adapters, device)
        self._walk(self._for_logits, rows, results)
        return results[self._head]

    def _walk(
        self,
        steps: Sequence[tuple[Op, list[Op], set[Op]]],
        rows: StepRows,
        results: dict[Op, Tensor],
    ) -> None:
        operations = ReferenceOperations(rows, self._weights, self.cache)
        for op, inputs, done_with in steps:
            results[op] = operations.run(op, [results[each] for each in inputs])
            for each in done_with:
                del results[each]


def _tail(span: Span) -> Span:
    """Cut a span down to the tokens that want logits."""
    skipped = len(span.token_ids) - span.num_logits
    return dataclasses.replace(span, token_ids=span.token_ids[skipped:], start=span.start + skipped)
