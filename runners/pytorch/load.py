"""Turns the settings into a `Model`: CPU or CUDA kernels, the reference, or the fallback."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line, shown

from ..quotas import usable_cpus
from .architecture import context_length, read_architecture
from .backends.cpu import compile_model
from .backends.cuda import load_on_cuda
from .backends.reference import ReferenceModel
from .checkpoints import Checkpoint, is_gguf
from .graph import Graph
from .model import Model
from .models import build_graph
from .ops import NotCoveredError
from .selfcheck import TOLERANCES, find_fault, probe_ids, tolerance_for
from .sizing import check_fit

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_QUANTIZATIONS = ("int4", "int8")

logger = logging.getLogger("tokenline")


def load_model(config: RunnerConfig) -> Model:
    """Blocks until the model has passed its self-check, or raises `StartupError`."""
    _check_choice("DTYPE", config.dtype, _DTYPES)
    _check_choice("KV_CACHE_DTYPE", config.kv_cache_dtype, _DTYPES)
    if config.quantization:
        _check_choice("QUANTIZATION", config.quantization, _QUANTIZATIONS)
    if config.device_map and config.device != "auto":
        raise StartupError("TOKENLINE_DEVICE and TOKENLINE_DEVICE_MAP cannot both be set")
    device = pick_device(config.device)
    architecture = read_architecture(config)
    length = context_length(architecture, config.max_model_len)
    asked = dataclasses.replace(config, device=device)
    config = dataclasses.replace(asked, max_model_len=length)
    torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))

    try:
        if config.device_map:
            raise NotCoveredError("it has a device map")
        if device != "cpu" and getattr(architecture, "quantization_config", None):
            raise NotCoveredError("its quantized weights might not fit the device once widened")
        graph = build_graph(architecture)
        checkpoint = _open_checkpoint(config, graph)
    except NotCoveredError as reason:
        if is_gguf(Path(config.model)):  # transformers' modules cannot read it
            raise StartupError(f"This GGUF cannot be served: {reason}") from None
        _refuse_kernel_settings(config, f"which does not cover this model: {reason}")
        logger.info("This model runs on transformers' modules: %s.", reason)
        check_fit(asked, architecture, None)
        return _fallback(config, architecture)
    check_fit(asked, architecture, graph)
    return (
        _compiled(config, graph, checkpoint, length)
        or _cuda(config, architecture, graph, checkpoint, length)
        or _reference(config, architecture, graph, checkpoint, length)
        or _fallback(config, architecture)
    )


def _check_choice(setting: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise StartupError(
            f"TOKENLINE_{setting}={shown(value)}: the PyTorch runner takes {', '.join(choices)}"
        )


def _open_checkpoint(config: RunnerConfig, graph: Graph) -> Checkpoint:
    if not config.quantization:
        return Checkpoint(Path(config.model), graph)
    from .checkpoints.quantizing import QuantizingCheckpoint  # only this needs `gguf`

    return QuantizingCheckpoint(Path(config.model), graph, config.quantization)


def _compiled(
    config: RunnerConfig, graph: Graph, checkpoint: Checkpoint, length: int
) -> Model | None:
    if config.device != "cpu" or os.name != "posix":
        _refuse_kernel_settings(config, "which runs only on the CPU, under Linux or macOS")
        return None
    if config.dtype in ("float32", "float16") and not _kernel_setting(config):
        return None
    try:
        return compile_model(config, graph, checkpoint, length)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        logger.debug("The CPU kernels failed.", exc_info=True)
    _refuse_kernel_settings(config, f"which failed with {cause}")
    logger.warning("The CPU kernels failed, so plain PyTorch runs the model. %s", cause)
    return None


def _cuda(
    config: RunnerConfig,
    architecture: PreTrainedConfig,
    graph: Graph,
    checkpoint: Checkpoint,
    length: int,
) -> Model | None:
    if not config.device.startswith("cuda"):
        return None
    dtype = _pick_dtype(config, architecture, graph, checkpoint)
    return load_on_cuda(config, graph, checkpoint, length, dtype)


def _reference(
    config: RunnerConfig,
    architecture: PreTrainedConfig,
    graph: Graph,
    checkpoint: Checkpoint,
    length: int,
) -> Model | None:
    dtype = _pick_dtype(config, architecture, graph, checkpoint)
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


def _kernel_setting(config: RunnerConfig) -> str | None:
    """A setting that only the CPU kernels can honour. Elsewhere, keys have the model's dtype."""
    if config.quantization:
        return f"TOKENLINE_QUANTIZATION={config.quantization}"
    if config.kv_cache_dtype not in ("auto", config.dtype):
        return f"TOKENLINE_KV_CACHE_DTYPE={config.kv_cache_dtype}"
    return None


def _refuse_kernel_settings(config: RunnerConfig, why: str) -> None:
    if setting := _kernel_setting(config):
        raise StartupError(f"{setting} needs the compiled CPU path, {why}")


def _pick_dtype(
    config: RunnerConfig, architecture: PreTrainedConfig, graph: Graph, checkpoint: Checkpoint
) -> torch.dtype:
    """The dtype of the activations, for a back end that computes in PyTorch."""
    if config.dtype != "auto":
        return cast(torch.dtype, getattr(torch, config.dtype))
    if config.device == "cpu":
        return torch.float32
    if architecture.dtype in TOLERANCES:
        return architecture.dtype
    head = checkpoint.stored(f"{graph.head.name}.weight")
    return head.dtype if isinstance(head, torch.Tensor) else torch.bfloat16


def pick_device(name: str) -> str:
    """The device that a value of TOKENLINE_DEVICE means on this machine."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    device = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if device not in present:
        raise StartupError(f"TOKENLINE_DEVICE={shown(name)}: this machine has {', '.join(present)}")
    return device
