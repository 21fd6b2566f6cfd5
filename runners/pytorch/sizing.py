"""Holds the PyTorch runner's estimate against its device, before any weight is read."""

import logging
import math
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError

from ..quotas import spare_ram, total_ram
from ..sizing import Need, kv_need, loaded_bytes, shortfall, stored_bytes, stored_itemsize
from .backends.cuda import SLOTS_SHARE
from .checkpoints import is_gguf
from .checkpoints.bits import bits_by_tensor, block_type_for
from .graph import Graph
from .loop.memory import GPU_SHARE, GPU_STEP_BYTES

logger = logging.getLogger("tokenline")


def check_fit(config: RunnerConfig, architecture: PreTrainedConfig, graph: Graph | None) -> None:
    """Warn of what will not fit. Refuse only weights that no amount of free memory could hold.

    `config.device` is a real one. `graph` is None for a model on transformers' modules.
    """
    if config.device_map:  # accelerate spreads it, down to the disk
        return
    needs = estimate(config, architecture, graph)
    if config.device.startswith("cuda"):
        free, total = torch.cuda.mem_get_info(config.device)
        share = int(total * (config.gpu_memory_utilization or GPU_SHARE))
        room = max(0, (free if config.kv_cache_bytes else min(free, share)) - GPU_STEP_BYTES)
        if config.uses_adapters:
            room = max(0, room - int(SLOTS_SHARE * total))
        place = f"that may be used of {config.device}"
    else:
        room, place = spare_ram(), "of free RAM"
        total = total_ram() + psutil.swap_memory().total
    if (line := shortfall(needs, room, place)) is None:
        return
    # A graph's weights are copied, at no fewer bytes than are counted here. transformers may only
    # map its files, and macOS grows its swap.
    if graph and not psutil.MACOS and _least_bytes(config, architecture, graph) > total:
        raise StartupError(line)
    logger.warning("%s.", line)


def estimate(
    config: RunnerConfig, architecture: PreTrainedConfig, graph: Graph | None
) -> list[Need]:
    folder, is_cpu = Path(config.model), config.device == "cpu"
    is_quantized = _is_quantized(config, architecture)
    itemsize = 4 if is_cpu else stored_itemsize(architecture)  # of what the model computes in
    if config.dtype != "auto":
        itemsize = getattr(torch, config.dtype).itemsize
    has_kernels = graph is not None and _asks_for_kernels(config)
    kv_itemsize = itemsize
    if graph is None:
        weights = loaded_bytes(folder, architecture, itemsize)
    elif not has_kernels:
        weights = graph_bytes(graph, itemsize)  # quantized ones are widened
    else:
        is_rounded = is_quantized or config.quantization or config.dtype == "bfloat16"
        kv_itemsize = 2 if is_rounded else 4
        narrowest = 2 if config.dtype == "bfloat16" else stored_itemsize(architecture)
        weights = graph_bytes(graph, narrowest, config.quantization)
        if is_quantized:
            weights = min(weights, stored_bytes(folder))
    if config.kv_cache_dtype != "auto":
        kv_itemsize = getattr(torch, config.kv_cache_dtype).itemsize
    adapters = config.adapter_cache_bytes if config.uses_adapters else 0
    return [
        Need("the weights", weights, _remedy(config, itemsize, graph is not None, is_quantized)),
        kv_need(config, architecture, kv_itemsize),
        Need("adapters", int(adapters), "lower TOKENLINE_ADAPTER_CACHE_BYTES"),
    ]


def graph_bytes(graph: Graph, itemsize: int, quantization: str | None = None) -> int:
    """The graph's tensors at `itemsize` bytes a number, or with the matrices quantized."""
    bits = bits_by_tensor(graph, quantization) if quantization else {}
    total = 0.0
    for name, shape in graph.tensors.items():
        if name != f"{graph.head.tied_to}.weight":
            block = block_type_for(bits[name], shape[-1]) if name in bits else None
            total += math.prod(shape) * (block.size_bytes / block.inputs if block else itemsize)
    return int(total)


def _is_quantized(config: RunnerConfig, architecture: PreTrainedConfig) -> bool:
    parts = architecture, architecture.get_text_config(decoder=True)
    has_fields = any(getattr(part, "quantization_config", None) for part in parts)
    return has_fields or is_gguf(Path(config.model))


def _asks_for_kernels(config: RunnerConfig) -> bool:
    needs_them = bool(config.quantization) or config.kv_cache_dtype not in ("auto", config.dtype)
    return config.device == "cpu" and (needs_them or config.dtype in ("auto", "bfloat16"))


def _least_bytes(config: RunnerConfig, architecture: PreTrainedConfig, graph: Graph) -> int:
    """A lower bound on the weights, whatever the files turn out to hold."""
    if not _asks_for_kernels(config):
        return graph_bytes(graph, 4 if config.dtype == "float32" else 2)
    if _is_quantized(config, architecture):
        return graph_bytes(graph, 1) // 2
    return graph_bytes(graph, 2, config.quantization)


def _remedy(config: RunnerConfig, itemsize: int, has_graph: bool, is_quantized: bool) -> str:
    if config.device == "cpu" and has_graph:
        if is_quantized and not _asks_for_kernels(config):
            return "unset TOKENLINE_DTYPE, which widens quantized weights"
        if not is_quantized and config.quantization != "int4":
            choices = "int4" if config.quantization else "int8 or int4"
            return f"set TOKENLINE_QUANTIZATION to {choices}"
    elif is_quantized and has_graph:
        return "quantized weights are widened on a GPU, and stay small with TOKENLINE_DEVICE=cpu"
    elif itemsize == 4 and not is_quantized:
        return "set TOKENLINE_DTYPE to bfloat16"
    elif config.device != "cpu":
        return "spread them with TOKENLINE_DEVICE_MAP=auto, or serve a quantized checkpoint"
    return "no setting makes them smaller, so it takes more memory or a smaller TOKENLINE_MODEL"
