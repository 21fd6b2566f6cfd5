"""Turns the settings into a `Model`: the CPU kernels, the reference back end, or the fallback."""

import dataclasses
import logging
import os
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line, shown

from ..quotas import usable_cpus
from .architecture import context_length, read_architecture
from .backends.cpu import compile_model
from .backends.reference import ReferenceModel
from .checkpoints import Checkpoint
from .graph import Graph
from .model import Model
from .models import build_graph
from .ops import NotCoveredError
from .selfcheck import TOLERANCES, find_fault, probe_ids, tolerance_for

_DTYPES = ("auto", "float32", "bfloat16", "float16")

logger = logging.getLogger("tokenline")


def load_model(config: RunnerConfig) -> Model:
    """Blocks until the model has passed its self-check, or raises `StartupError`."""
    if config.dtype not in _DTYPES:
        raise StartupError(
            f"TOKENLINE_DTYPE={shown(config.dtype)}: the PyTorch runner takes {', '.join(_DTYPES)}"
        )
    if config.quantization not in (None, "int8"):
        raise StartupError(
            f"TOKENLINE_QUANTIZATION={shown(config.quantization)}: the PyTorch runner has only int8"
        )
    if config.device_map and config.device != "auto":
        raise StartupError("TOKENLINE_DEVICE and TOKENLINE_DEVICE_MAP cannot both be set")
    device = _pick_device(config.device)
    architecture = read_architecture(config)
    length = context_length(architecture, config.max_model_len)
    config = dataclasses.replace(config, device=device, max_model_len=length)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))

    try:
        if config.device_map:
            raise NotCoveredError("it has a device map")
        if device != "cpu" and getattr(architecture, "quantization_config", None):
            raise NotCoveredError("its quantized weights might not fit the device once widened")
        graph = build_graph(architecture)
        checkpoint = Checkpoint(Path(config.model), graph)
    except NotCoveredError as reason:
        _refuse_quantization(config, f"which does not cover this model: {reason}")
        logger.info("This model runs on transformers' modules: %s.", reason)
        return _fallback(config, architecture)
    return (
        _compiled(config, graph, checkpoint, length)
        or _reference(config, architecture, graph, checkpoint, length)
        or _fallback(config, architecture)
    )


def _compiled(
    config: RunnerConfig, graph: Graph, checkpoint: Checkpoint, length: int
) -> Model | None:
    if config.device != "cpu" or os.name != "posix":
        _refuse_quantization(config, "which runs only on the CPU, under Linux or macOS")
        return None
    if config.dtype != "auto" and not config.quantization:
        return None
    try:
        return compile_model(graph, checkpoint, length, config.quantization)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        logger.debug("The CPU kernels failed.", exc_info=True)
    _refuse_quantization(config, f"which failed with {cause}")
    logger.warning("The CPU kernels failed, so plain PyTorch runs the model. %s", cause)
    return None


def _reference(
    config: RunnerConfig,
    architecture: PreTrainedConfig,
    graph: Graph,
    checkpoint: Checkpoint,
    length: int,
) -> Model | None:
    dtype = torch.float32
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif config.device != "cpu":
        stated, stored = architecture.dtype, checkpoint[f"{graph.head.name}.weight"].dtype
        dtype = stated if stated in TOLERANCES else stored
    model = ReferenceModel(graph, checkpoint, length, torch.device(config.device), dtype)
    probes = probe_ids(model.info)
    expected = model.plain_logits(probes)
    tolerance = tolerance_for(graph, dtype)
    if fault := find_fault(model, lambda ids: expected[probes.index(list(ids))], tolerance):
        logger.warning("The reference back end failed its self-check: %s.", fault)
        return None
    return model


def _fallback(config: RunnerConfig, architecture: PreTrainedConfig) -> Model:
    # transformers' model code takes seconds to import, and the other paths need none.
    from .fallback.choose import load_fallback

    return load_fallback(config, architecture)


def _refuse_quantization(config: RunnerConfig, why: str) -> None:
    if config.quantization:
        raise StartupError(f"TOKENLINE_QUANTIZATION=int8 needs the compiled CPU path, {why}")


def _pick_device(name: str) -> str:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    device = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if device not in present:
        raise StartupError(f"TOKENLINE_DEVICE={shown(name)}: this machine has {', '.join(present)}")
    return device
