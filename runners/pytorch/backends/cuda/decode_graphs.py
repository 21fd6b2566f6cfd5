"""CUDA graphs of a decoding step, one for each of a few batch sizes.

All of them read one buffer of inputs and write one of logits, and they share their other memory.
Without a GPU, a replay runs the same calls on the same buffers, so that tests can follow them.
"""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .step import StepInputs, StepLayout
from .transfer import upload_into

_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class DecodeGraphs:
    """Captures `run` as CUDA graphs, and replays them for steps of up to `max_rows` tokens."""

    def __init__(
        self,
        run: Callable[[StepInputs, Tensor], object],
        empty: Callable[[int], StepLayout],
        max_rows: int,
        pages_per_row: int,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """`empty(size)` lays out a step of nothing but padding, which writes to no cache."""
        self._sizes = _SIZES[: bisect.bisect_left(_SIZES, max_rows) + 1]
        largest = self._sizes[-1]
        room = len(empty(largest).packed()) + largest * pages_per_row + 4  # the end is aligned too
        self._inputs = torch.zeros(room, dtype=torch.int32, device=device)
        self._logits = torch.empty(largest, vocab_size, device=device)
        self._steps: dict[int, StepInputs] = {}
        self._replays: dict[int, Callable[[], object]] = {}
        pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        for size in reversed(self._sizes):  # so that the smaller fit in the largest one's memory
            layout = empty(size)
            self._steps[size] = layout.views(self._inputs)
            self._replays[size] = call = functools.partial(
                run, self._steps[size], self._logits[:size]
            )
            if pool is not None:
                self.write(size, layout)
                call()  # compiles kernels and sets up cuBLAS, which a capture cannot
                graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
                with (
                    torch.cuda.stream(stream),  # a failed capture would not leave its stream
                    torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
                ):
                    call()
                self._replays[size] = graph.replay

    def size_for(self, rows: int) -> int | None:
        return next((size for size in self._sizes if size >= rows), None)

    def write(self, size: int, layout: StepLayout) -> StepInputs:
        """Queue the inputs of the next replay, behind any replay that still reads the last ones."""
        packed = layout.packed()
        upload_into(self._inputs[: len(packed)], packed)
        return self._steps[size]

    def replay(self, size: int) -> Tensor:
        self._replays[size]()
        return self._logits[:size]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen, so there is only one."""
    return torch.cuda.Stream(device)
