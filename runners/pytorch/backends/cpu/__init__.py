"""The CPU back end: a whole forward pass in kernels that numba builds. See docs/kernels.md."""

import contextlib

import torch

from ....quotas import usable_cpus
from ...checkpoints import Checkpoint
from ...graph import Graph
from ...model import Model
from ...ops import Experts
from ...selfcheck import ROUNDED_TOLERANCE, find_fault, probe_ids, tolerance_for
from ..reference import plain_logits


class KernelError(Exception):
    """The kernels were built, but do not give the reference's logits."""


def compile_model(
    graph: Graph, checkpoint: Checkpoint, context_length: int, dtype: str, kv_dtype: str
) -> Model:
    """A model that has passed its self-check. Building may fail in any way that numba can."""
    # Imported late: a GPU needs no numba, and a numba that cannot be imported is one such failure.
    from .arena import return_freed_memory
    from .cache import cpu_features
    from .model import CompiledModel
    from .precision import Precision
    from .vectors import best_tile
    from .weights import Weights

    tile = best_tile(cpu_features())
    precision = Precision.of(dtype, kv_dtype, tile, cpu_features())
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        if graph.all(Experts):
            # Thousands of small copies. On a busy machine, each would wait for a thread's turn.
            always.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        weights = Weights(graph, checkpoint, tile, precision)
        model = CompiledModel(weights, context_length, usable_cpus())
        on_failure.callback(model.close)
        probes = probe_ids(model.info)
        expected = plain_logits(graph, checkpoint, probes)
        tolerance = tolerance_for(graph, weights.kv.dtype)
        if weights.is_rounded or weights.kv.dtype != torch.float32:
            tolerance = ROUNDED_TOLERANCE
        if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
            raise KernelError(f"its self-check failed: {fault}")
        on_failure.pop_all()
    return_freed_memory()
    return model
