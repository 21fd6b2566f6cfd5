"""The compiled CPU path: a whole forward pass in kernels that numba builds. See docs/kernels.md."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tokenline.contract import RunnerConfig

from ...model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger("tokenline")


def compile_model(
    config: RunnerConfig, architecture: "PreTrainedConfig", general: Callable[[], Model]
) -> Model | None:
    """A model that has passed its self-check, or None if the kernels do not cover this one.

    `general` is called once an adapter needs it.
    """
    is_int8 = config.quantization == "int8"
    if config.device != "cpu" or os.name != "posix" or not (is_int8 or config.dtype == "auto"):
        return None
    # Imported late: a GPU needs no numba, and the kernels can be imported without transformers.
    from ...checkpoint import context_length
    from ...quotas import usable_cpus
    from ...selfcheck import TOLERANCES, find_fault, probe_ids
    from .arena import return_freed_memory
    from .decoder import NotCoveredError, describe
    from .model import CompiledModel
    from .reference import plain_logits
    from .routing import RoutedModel
    from .tensors import Checkpoint
    from .tile import best_tile
    from .weights import Weights

    try:
        decoder = describe(architecture)
        checkpoint = Checkpoint(Path(config.model), decoder)
    except NotCoveredError as reason:
        logger.info("The compiled CPU path does not cover this model: %s.", reason)
        return None
    weights = Weights(decoder, checkpoint, best_tile(), is_int8)
    length = context_length(architecture, config.max_model_len)
    model = CompiledModel(weights, length, usable_cpus())

    probes = probe_ids(model.info)
    expected = plain_logits(decoder, checkpoint, probes, is_int8)
    tolerance = TOLERANCES[torch.float16 if is_int8 else torch.float32]  # of the KV cache
    if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
        logger.warning("The compiled CPU path failed its self-check: %s.", fault)
        model.close()
        return None
    return_freed_memory()
    return model if is_int8 else RoutedModel(model, general)
