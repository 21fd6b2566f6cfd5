"""The CPU back end: a whole forward pass in kernels that numba builds. See docs/kernels.md."""

import contextlib

import torch

from ....quotas import usable_cpus
from ...checkpoints import Checkpoint
from ...graph import Graph
from ...model import Model
from ...ops import Experts
from ...selfcheck import find_fault, probe_ids, tolerance_for
from ..reference import plain_logits


class KernelError(Exception):
    """The kernels were built, but do not give the reference's logits."""


def compile_model(
    graph: Graph, checkpoint: Checkpoint, context_length: int, quantization: str | None
) -> Model:
    """A model that has passed its self-check. Building may fail in any way that numba can."""
    # Imported late: a GPU needs no numba, and a numba that cannot be imported is one such failure.
    from .arena import return_freed_memory
    from .formats import PRECISIONS
    from .model import CompiledModel
    from .tile import best_tile
    from .weights import Weights

    precision = PRECISIONS[quantization]
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        if graph.all(Experts):
            # Thousands of small copies. On a busy machine, each would wait for a thread's turn.
            always.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        weights = Weights(graph, checkpoint, best_tile(), precision)
        model = CompiledModel(weights, context_length, usable_cpus())
        on_failure.callback(model.close)
        probes = probe_ids(model.info)
        rounded = precision.weights.rounded if precision.weights else None
        expected = plain_logits(graph, checkpoint, probes, rounded)
        tolerance = tolerance_for(graph, precision.kv.dtype)
        if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
            raise KernelError(f"its self-check failed: {fault}")
        on_failure.pop_all()
    return_freed_memory()
    return model
