"""Sizes the KV cache, gives it to the model, and fits the context to it."""

import dataclasses
import logging

import torch

from tokenline.contract import ModelInfo, RunnerConfig
from tokenline.errors import StartupError, first_line

from ..model import PAGE_TOKENS, CacheMemory, Model
from ..quotas import spare_ram
from .pages import PagePool
from .scheduler import pages_for

GPU_SHARE = 0.9
GPU_STEP_BYTES = 1 << 30  # left free for a step's activations and logits
# By default, prefixes that no job uses keep the larger of these amounts of RAM resident.
IDLE_BYTES = 256 << 20
IDLE_TOKENS = 4096

logger = logging.getLogger("tokenline")


def make_cache(model: Model, config: RunnerConfig) -> tuple[PagePool, ModelInfo]:
    """The pool always holds one sequence of the context that is returned."""
    if config.gpu_memory_utilization is not None and model.device.type != "cuda":
        raise StartupError(
            f"TOKENLINE_GPU_MEMORY_UTILIZATION needs a CUDA device, and the model is on "
            f"{model.device.type}; use TOKENLINE_KV_CACHE_BYTES"
        )
    page_bytes = max(model.cache.page_bytes, 1)
    sides = 2 if model.info.is_encoder_decoder else 1
    budget = config.kv_cache_bytes or _default_budget(model.device, config)
    num_pages, idle_limit = budget // page_bytes, None
    if config.kv_cache_bytes is None and model.device.type != "cuda":
        idle_limit = max(IDLE_BYTES // page_bytes, pages_for(IDLE_TOKENS))
        most_held = config.max_num_seqs * pages_for(sides * model.info.context_length)
        num_pages = min(num_pages, most_held + idle_limit)

    context = min(model.info.context_length, num_pages * PAGE_TOKENS // sides)
    if context < model.info.context_length:
        needed = pages_for(sides * model.info.context_length) * page_bytes
        problem = (
            f"The KV cache of {budget:,} bytes holds a context of {context:,} tokens; "
            f"for {model.info.context_length:,}, set TOKENLINE_KV_CACHE_BYTES to {needed}"
        )
        if config.max_model_len is not None or not context:
            raise StartupError(f"{problem}, or lower TOKENLINE_MAX_MODEL_LEN")
        logger.warning("%s.", problem)

    if model.paged:
        try:
            # Left unwritten: the system backs a page with RAM only when it is first used.
            memory = torch.empty((num_pages, page_bytes), dtype=torch.uint8, device=model.device)
        except RuntimeError as error:
            raise StartupError(
                f"TOKENLINE_KV_CACHE_BYTES: cannot reserve {budget:,} bytes: {first_line(error)}"
            ) from None
        model.attach(CacheMemory(memory, memory[:0], memory[:0]))
    return PagePool(num_pages, idle_limit), dataclasses.replace(model.info, context_length=context)


def _default_budget(device: torch.device, config: RunnerConfig) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = int(total * (config.gpu_memory_utilization or GPU_SHARE))
        return max(0, min(free, share - torch.cuda.memory_reserved(device)) - GPU_STEP_BYTES)
    # MPS backs the whole pool at once, out of the same RAM.
    return spare_ram() // (2 if device.type == "cpu" else 4)
