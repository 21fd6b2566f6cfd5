"""The CPU back end: a whole forward pass in kernels that numba builds. See docs/kernels.md."""

import contextlib

from ....quotas import usable_cpus
from ...checkpoints import Checkpoint
from ...graph import Graph
from ...model import Model
from ...selfcheck import TOLERANCES, find_fault, probe_ids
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
    weights = Weights(graph, checkpoint, best_tile(), precision)
    with contextlib.ExitStack() as on_failure:
        model = CompiledModel(weights, context_length, usable_cpus())
        on_failure.callback(model.close)
        probes = probe_ids(model.info)
        rounded = precision.weights.rounded if precision.weights else None
        expected = plain_logits(graph, checkpoint, probes, rounded)
        tolerance = TOLERANCES[precision.kv.dtype]
        if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
            raise KernelError(f"its self-check failed: {fault}")
        on_failure.pop_all()
    return_freed_memory()
    return model
