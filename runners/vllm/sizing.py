"""Holds an estimate of what vLLM will take against one device, before an engine starts.

It only warns: vLLM has too many ways to place and store weights for a refusal to be sure.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

from tokenline.contract import RunnerConfig

from ..quotas import spare_ram
from ..sizing import Need, kv_need, loaded_bytes, shortfall

logger = logging.getLogger("tokenline")


def warn_of_shortfall(config: RunnerConfig, engine: Any, shapes: Iterable[tuple[int, int]]) -> None:
    """Log what will not fit. `engine` is vLLM's config; `shapes` are of the layers with LoRA."""
    parallel, cache = engine.parallel_config, engine.cache_config
    if current_platform.is_cpu():
        room, place = spare_ram() // parallel.local_world_size, "of free RAM for each worker"
    elif current_platform.is_cuda_alike():
        share = 1 if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization
        room = int(current_platform.get_device_total_memory() * share)
        place = "that may be used of each GPU"
    else:
        return
    if line := shortfall(estimate(config, engine, shapes), room, place):
        logger.warning("%s.", line)


def estimate(config: RunnerConfig, engine: Any, shapes: Iterable[tuple[int, int]]) -> list[Need]:
    """What one worker will take."""
    model, parallel, cache = engine.model_config, engine.parallel_config, engine.cache_config
    itemsize = model.dtype.itemsize
    # A checkpoint that is quantized as it loads has 8 bits a weight, or fewer.
    each = 1 if model.quantization else itemsize
    weights = loaded_bytes(Path(config.model), model.hf_config, each) // parallel.world_size
    remedy = "serve a quantized checkpoint, or raise TOKENLINE_TENSOR_PARALLEL_SIZE"
    if current_platform.is_cpu():
        remedy = "use the pytorch backend with TOKENLINE_QUANTIZATION"
    if itemsize == 4:
        remedy = "set TOKENLINE_DTYPE to bfloat16"

    kv_itemsize = {"auto": itemsize, "float16": 2, "bfloat16": 2}.get(cache.cache_dtype, 1)
    slots = 0
    if lora := engine.lora_config:
        # Every slot has the highest rank. Workers that share a layer each hold much of it.
        numbers = lora.max_loras * lora.max_lora_rank * sum(map(sum, shapes))
        slots = numbers * itemsize // parallel.pipeline_parallel_size
    return [
        Need("the weights", weights, remedy),
        Need("adapter slots", slots, "lower TOKENLINE_MAX_LORA_RANK"),
        kv_need(config, model.hf_config, kv_itemsize, parallel.world_size),
    ]
