"""The CPU back end: a whole forward pass in kernels that numba builds. See docs/kernels.md."""

import contextlib
from pathlib import Path

import torch

from tokenline.contract import RunnerConfig

from ....quotas import usable_cpus
from ...checkpoints import Checkpoint
from ...graph import Graph
from ...model import Model
from ...ops import Experts


def compile_model(
    config: RunnerConfig, graph: Graph, checkpoint: Checkpoint, context_length: int
) -> Model:
    """Build the model and run its self-check. This may fail in any way that numba can."""
    # Imported late: a GPU needs no numba, and a numba that cannot be imported is one such failure.
    from .arena import return_freed_memory
    from .cache import cpu_features
    from .model import CompiledModel
    from .precision import Precision
    from .vectors import best_tile
    from .verify import verify
    from .weights import Weights

    tile = best_tile(cpu_features())
    precision = Precision.of(config.dtype, config.kv_cache_dtype, tile, cpu_features())
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        if graph.all(Experts):
            # Thousands of small copies. On a busy machine, each would wait for a thread's turn.
            always.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        weights = Weights(graph, checkpoint, tile, precision)
        model = CompiledModel(weights, context_length, usable_cpus())
        on_failure.callback(model.close)
        verify(model, Path(config.model))
        on_failure.pop_all()
    return_freed_memory()
    return model
