"""A `SamplingModel` that runs a graph on Triton kernels, and its decoding steps as CUDA graphs."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenline.contract import Adapter, LoadedAdapter, ModelInfo
from tokenline.errors import first_line

from ... import ops
from ...checkpoints import Checkpoint
from ...graph import Graph
from ...lora import fit_graph, size_bytes
from ...model import PAGE_TOKENS, CacheMemory, Draw, Picks, Span, image_features
from ..reference.cache import CacheViews
from . import SLOTS_SHARE
from .decode_graphs import DecodeGraphs
from .fusion import plan_calls
from .operations import CudaOperations, PatchedRows, ResidentTensors
from .sampler import DeviceSampler
from .slots import AdapterSlots, DeviceAdapter, slot_bytes
from .step import Slots, StepInputs, StepLayout, rows_by_adapter
from .transfer import upload
from .weights import FusedWeights

MIN_SLOTS, MAX_SLOTS = 4, 64
# A token and its drafts. In a CUDA graph each is a row of its own, and reads all the keys.
_LONGEST_DECODED_SPAN = 16

logger = logging.getLogger("tokenline")


class CudaModel:
    """Serves a graph on one GPU. On the CPU it runs only in Triton's interpreter, for tests."""

    paged = True

    def __init__(
        self,
        graph: Graph,
        checkpoint: Checkpoint,
        context_length: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        max_sequences: int = 256,
        num_slots: int | None = None,
    ) -> None:
        """With no `num_slots`, adapters' slots take a share of the device's memory."""
        self.info = ModelInfo(context_length=context_length, vocab_size=graph.head.outputs)
        self.device = device
        self._graph, self._checkpoint, self._max_sequences = graph, checkpoint, max_sequences
        self.weights = weights = FusedWeights(graph, checkpoint, device, dtype)
        self._calls = plan_calls(graph, weights.projections)
        self._cache = CacheViews(graph, dtype)
        self.cache = self._cache.spec
        if num_slots is None:
            num_slots = _affordable_slots(device, slot_bytes(weights.projections))
        self.slots = AdapterSlots(weights.projections, num_slots)
        frequencies = {op.rotation: _frequencies(op.rotation, device) for op in graph.all(ops.Rope)}
        axes = {each: each.axes.to(device) for each in frequencies if each.axes is not None}
        self._resident = ResidentTensors(
            weights, self.slots.stacks, self._cache.views, frequencies, axes
        )
        self.adapters: dict[str | None, DeviceAdapter] = {
            None: DeviceAdapter({}, {}, 0, self.info.vocab_size)
        }
        self._sampler = DeviceSampler()
        self._graphs: DecodeGraphs | None = None
        self._has_captured = False
        self._can_capture = _experts_stay_on_device(graph, weights)
        self._loading = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.description = self._describe()

    def attach(self, memory: CacheMemory) -> None:
        """Take the cache memory, and capture the CUDA graphs, which hold its addresses."""
        self._wait()
        self._graphs = None
        self._cache.attach(memory)
        if self._can_capture:
            self._capture()
        self.description = self._describe()

    def _capture(self) -> None:
        try:
            with self._running():
                self._graphs = DecodeGraphs(
                    self._decode,
                    lambda size: StepLayout([], self.cache, {}, self.slots.count, size),
                    self._max_sequences,
                    2 * -(-self.info.context_length // PAGE_TOKENS),
                    self.info.vocab_size,
                    self.device,
                )
        except RuntimeError as error:
            if not self._has_captured:
                raise
            # The kernels have passed the self-check. Most likely the caches took all the memory.
            logger.warning(
                "Decoding runs without CUDA graphs, and is slower. If memory ran out, lower "
                "TOKENLINE_KV_CACHE_BYTES or TOKENLINE_GPU_MEMORY_UTILIZATION. %s",
                first_line(error),
            )
        self._has_captured = True

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        # On the stream of the steps, each of its hundreds of copies would wait for a step.
        with torch.cuda.stream(self._loading):
            patches, vocab_size = fit_graph(
                adapter, self._graph, self._checkpoint, self.device, self.weights.dtype
            )
            split = self.slots.split(patches, vocab_size)
        if self._loading:
            self._loading.synchronize()
        self.adapters.setdefault(adapter.digest, split)
        return LoadedAdapter(size_bytes=size_bytes(patches), vocab_size=vocab_size)

    def unload_adapter(self, digest: str) -> None:
        self._wait()  # or a load could be given its memory while a step still reads it
        self.slots.forget(digest)
        self.adapters.pop(digest, None)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        return self.launch(spans, None)

    def launch(self, spans: Sequence[Span], last_ids: Tensor | None) -> Tensor:
        adapters = {span.adapter: self.adapters[span.adapter] for span in spans}
        with self._running():
            slots = self.slots.assign(adapters)
            patched = self._patched(spans, adapters, slots)
            images = [(rows, upload(x.numpy(), self.device)) for rows, x in image_features(spans)]
            size = None if patched or images else self._graph_size(spans)
            layout = StepLayout(spans, self.cache, slots, self.slots.count, size)
            if size and self._graphs:
                _insert_last_ids(self._graphs.write(size, layout), last_ids)
                return self._graphs.replay(size)[: sum(span.num_logits for span in spans)]
            step = layout.views(upload(layout.packed(), self.device))
            _insert_last_ids(step, last_ids)
            operations = CudaOperations(self._resident, step, patched, images)
            logits = operations.logits(self._calls, self._graph.head)
            return logits[:, : max(adapter.vocab_size for adapter in adapters.values())]

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Picks:
        with self._running():
            return self._sampler.sample(logits, draws)

    def release(self, sequence_id: int) -> None:
        self._sampler.release(sequence_id)

    def close(self) -> None:
        """The weights go with the last reference to the model."""
        self._wait()
        self._graphs = None

    def _describe(self) -> str:
        dtype = str(self.weights.dtype).removeprefix("torch.")
        graphs = "with" if self._graphs else "without"
        return (
            f"CUDA model on {self.device}, {dtype}, {graphs} graphs, "
            f"{self.slots.count} adapter slots"
        )

    def _decode(self, step: StepInputs, out: Tensor) -> None:
        CudaOperations(self._resident, step).logits(self._calls, self._graph.head, out)

    def _graph_size(self, spans: Sequence[Span]) -> int | None:
        """Return the size of the CUDA graph that can run these spans, if there is one."""
        longest = 1 if self.cache.state_bytes else _LONGEST_DECODED_SPAN
        if self._graphs and all(
            span.num_logits == len(span.token_ids) <= longest for span in spans
        ):
            return self._graphs.size_for(sum(span.num_logits for span in spans))
        return None

    def _patched(
        self, spans: Sequence[Span], adapters: Mapping[str | None, DeviceAdapter], slots: Slots
    ) -> list[PatchedRows]:
        """Return every adapter's rows and patches, or nothing if slots hold all that they need."""
        left = {
            digest: each.others if digest in slots else {**each.plain, **each.others}
            for digest, each in adapters.items()
        }
        if not any(left.values()):
            return []
        rows, logit_rows = rows_by_adapter(spans), rows_by_adapter(spans, of_logits=True)
        return [
            PatchedRows(
                upload(np.array(rows[digest], dtype=np.int64), self.device),
                upload(np.array(logit_rows[digest], dtype=np.int64), self.device),
                left[digest],
                each.vocab_size,
            )
            for digest, each in adapters.items()
        ]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Make our device the current one. Triton launches there, wherever the tensors are."""
        index = self.device if self.device.type == "cuda" else -1
        with torch.inference_mode(), torch.cuda.device(index):
            yield

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _insert_last_ids(step: StepInputs, last_ids: Tensor | None) -> None:
    """Put the tokens that only the device knows in place of their stand-ins."""
    if last_ids is not None and len(last_ids):
        picked = last_ids.index_select(0, (~step.ids).clamp(min=0))
        step.ids.copy_(torch.where(step.ids < 0, picked, step.ids))


def _frequencies(rotation: ops.Rotation, device: torch.device) -> Tensor:
    short, long = rotation.frequencies, rotation.long_frequencies
    return torch.stack([short, short if long is None else long]).to(device)


def _affordable_slots(device: torch.device, size: int) -> int:
    if device.type != "cuda":
        return MIN_SLOTS
    budget = SLOTS_SHARE * torch.cuda.get_device_properties(device).total_memory
    return min(max(int(budget // size), MIN_SLOTS), MAX_SLOTS)


def _experts_stay_on_device(graph: Graph, weights: FusedWeights) -> bool:
    """Return whether experts can run inside a CUDA graph.

    On some GPUs `grouped_mm` reads each expert's count of rows back, which a capture forbids.
    """
    device = weights.device
    is_native = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)
    return all(
        is_native and weights.stacked(f"{op.name}.{stack}") is not None
        for op in graph.all(ops.Experts)
        for stack in ("gate_up_proj", "down_proj")
    )
