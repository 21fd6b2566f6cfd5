"""The operations as Triton kernels and CUDA graphs, for an NVIDIA GPU. See docs/gpu.md.

Triton is imported only when a model is loaded, since PyTorch brings it only on Linux with CUDA.
"""

import gc
import logging

import torch

from tokenline.contract import RunnerConfig
from tokenline.errors import first_line

from ...checkpoints import Checkpoint
from ...graph import Graph
from ...model import Model

SLOTS_SHARE = 0.04  # of the device's memory, for adapters' slots

logger = logging.getLogger("tokenline")


def load_on_cuda(
    config: RunnerConfig, graph: Graph, checkpoint: Checkpoint, length: int, dtype: torch.dtype
) -> Model | None:
    """Load a model and check it. If either fails, warn, free its memory and return None."""
    try:
        return _checked_model(config, graph, checkpoint, length, dtype)
    except Exception as error:
        logger.debug("The CUDA kernels failed.", exc_info=True)
        cause = f"{type(error).__name__}: {first_line(error)}"
    logger.warning("The CUDA kernels failed, so plain PyTorch runs the model. %s", cause)
    gc.collect()
    torch.cuda.empty_cache()
    return None


def _checked_model(
    config: RunnerConfig, graph: Graph, checkpoint: Checkpoint, length: int, dtype: torch.dtype
) -> Model:
    from .check import find_cuda_fault
    from .model import CudaModel

    model = CudaModel(
        graph,
        checkpoint,
        length,
        torch.device(config.device),
        dtype,
        max_sequences=config.max_num_seqs,
        num_slots=None if config.uses_adapters else 0,
    )
    if fault := find_cuda_fault(model, graph):
        raise RuntimeError(f"the model failed its self-check: {fault}")
    return model
