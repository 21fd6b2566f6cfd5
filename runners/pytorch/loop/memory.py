"""Splits one budget among the caches, gives them to the model, and fits the context to them."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenline.contract import ModelInfo, RunnerConfig
from tokenline.errors import StartupError, first_line

from ...quotas import spare_ram
from ..model import CacheMemory, CacheSpec, Model
from .caches import Caches
from .pages import PagePool, pages_for
from .windows import pages_in_window

GPU_SHARE = 0.9
GPU_STEP_BYTES = 1 << 30  # left free for a step's activations and logits
# By default, prefixes that no job uses keep the larger of these amounts of RAM resident.
IDLE_BYTES = 256 << 20
IDLE_TOKENS = 4096
IDLE_STATES = 6
IDLE_EMPTY_PAGES = 1 << 15  # where no layer has full pages; each costs only its key
TYPICAL_TOKENS = 2048
KEPT_SHARE = 0.25  # of the budget, for windows and states, however long the model's own context

logger = logging.getLogger("tokenline")


class AttachedCaches(NamedTuple):
    """The memory that a model was attached to, its bookkeeping, and the context that it holds."""

    memory: CacheMemory
    caches: Caches
    info: ModelInfo


class _PoolNeeds(NamedTuple):
    """One of the three pools. Counts are of its pages or slots."""

    item_bytes: int
    needed: int  # by one sequence
    typical: int  # for a typical sequence and its next turn; spare memory is split by this
    min_idle: int
    idle_per_held: int


def make_caches(
    model: Model, config: RunnerConfig, draft: Model | None = None, image_tokens: int = 0
) -> AttachedCaches:
    """Allocate the pools, and attach the models. They hold one sequence of the returned context.

    A draft model gets a page of its own for each of the model's, out of the same budget.
    `image_tokens` is the most tokens of an image that must run in one step.
    """
    if config.gpu_memory_utilization is not None and model.device.type != "cuda":
        raise StartupError(
            f"TOKENLINE_GPU_MEMORY_UTILIZATION needs a CUDA device, and the model is on "
            f"{model.device.type}; use TOKENLINE_KV_CACHE_BYTES"
        )
    sides = 2 if model.info.is_encoder_decoder else 1
    budget = config.kv_cache_bytes or _default_budget(model.device, config)
    draft_page_bytes = draft.cache.page_bytes + draft.cache.window_page_bytes if draft else 0
    spec = dataclasses.replace(model.cache, page_bytes=model.cache.page_bytes + draft_page_bytes)
    context = _fit_context(spec, model.info.context_length, config, budget, sides, image_tokens)
    kinds = _pool_needs(spec, pages_for(sides * context), image_tokens)
    limits_idle = config.kv_cache_bytes is None and model.device.type != "cuda"
    idle_bytes = IDLE_BYTES // max(1, sum(kind.item_bytes > 0 for kind in kinds))

    pools = []
    for kind, count in zip(kinds, _split(budget, kinds), strict=True):
        most_held = config.max_num_seqs * kind.needed
        idle_limit = None
        if not kind.item_bytes:  # pages of no bytes still carry the keys of the prefix cache
            idle_limit = max(IDLE_EMPTY_PAGES, kind.needed)
            count = most_held and most_held + idle_limit
        elif limits_idle:
            idle_limit = max(idle_bytes // kind.item_bytes, kind.min_idle)
            count = min(count, most_held * (1 + kind.idle_per_held) + idle_limit)
        pools.append(PagePool(count, idle_limit, kind.idle_per_held))

    pages, window_pages, states = pools
    try:
        memory = _attach(model, [pool.num_pages for pool in pools])
        if draft:
            _attach(draft, [pages.num_pages, pages.num_pages, 0])
    except MemoryError as error:
        raise StartupError(
            f"TOKENLINE_KV_CACHE_BYTES: cannot reserve {budget:,} bytes: {error}"
        ) from None
    caches = Caches(spec, pages, window_pages, states)
    return AttachedCaches(memory, caches, dataclasses.replace(model.info, context_length=context))


def _attach(model: Model, counts: Sequence[int]) -> CacheMemory:
    """Give the model pools of that many pages, window pages and states."""
    sizes = model.cache.page_bytes, model.cache.window_page_bytes, model.cache.state_bytes
    shapes = [(count * model.paged, size) for count, size in zip(counts, sizes, strict=True)]
    try:
        # Left unwritten: the system backs a page with RAM only when it is first used.
        tensors = [torch.empty(shape, dtype=torch.uint8, device=model.device) for shape in shapes]
    except RuntimeError as error:
        raise MemoryError(first_line(error)) from None
    memory = CacheMemory(*tensors)
    if model.paged:
        model.attach(memory)
    return memory


def _pool_needs(spec: CacheSpec, num_pages: int, image_tokens: int) -> list[_PoolNeeds]:
    """Pages, window pages and states, for sequences of at most `num_pages`."""
    typical, idle = min(num_pages, pages_for(TYPICAL_TOKENS)), pages_for(IDLE_TOKENS)
    window = (
        min(num_pages, pages_in_window(spec.window, image_tokens)) if spec.window_page_bytes else 0
    )
    # A turn leaves a window or a snapshot where it began, after its prompt and after its reply.
    return [
        _PoolNeeds(spec.page_bytes, num_pages, typical, idle, 0),
        _PoolNeeds(
            spec.window_page_bytes, window, min(typical, 3 * window), max(idle, 5 * window), 1
        ),
        _PoolNeeds(spec.state_bytes, int(spec.state_bytes > 0), 3, IDLE_STATES, 2),
    ]


def _fit_context(
    spec: CacheSpec, wanted: int, config: RunnerConfig, budget: int, sides: int, image_tokens: int
) -> int:
    """The model's context, or as much of it as the budget holds."""
    kinds = _pool_needs(spec, pages_for(wanted), image_tokens)
    weights = [kind.item_bytes * kind.typical for kind in kinds]
    # A context that nobody asked for must not leave a hybrid model one state, and so no batch.
    kept_share = 0.0
    if config.max_model_len is None:
        kept_share = min(KEPT_SHARE, sum(weights[1:]) / max(1, sum(weights)))

    def bytes_for(context: int) -> int:
        kinds = _pool_needs(spec, pages_for(sides * context), image_tokens)
        sizes = [kind.item_bytes * kind.needed for kind in kinds]
        return max(sum(sizes), math.ceil(sizes[0] / (1 - kept_share)))

    context = bisect.bisect(range(1, wanted + 1), budget, key=bytes_for)
    if context < wanted:
        problem = (
            f"The KV cache of {budget:,} bytes holds a context of {context:,} tokens; "
            f"for {wanted:,}, set TOKENLINE_KV_CACHE_BYTES to {bytes_for(wanted)}"
        )
        if config.max_model_len is not None or not context:
            raise StartupError(f"{problem}, or lower TOKENLINE_MAX_MODEL_LEN")
        logger.warning("%s.", problem)
    return context


def _split(budget: int, kinds: Sequence[_PoolNeeds]) -> list[int]:
    """A count for each kind: in proportion to typical use, but no less than one sequence needs."""
    counts = []
    for index, kind in enumerate(kinds):
        count, later = 0, kinds[index + 1 :]
        if kind.item_bytes:
            typical_bytes = sum(each.item_bytes * each.typical for each in [kind, *later])
            spare = budget - sum(each.item_bytes * each.needed for each in later)
            share = budget * kind.typical // typical_bytes
            count = min(max(share, kind.needed), spare // kind.item_bytes)
        counts.append(count)
        budget -= count * kind.item_bytes
    return counts


def _default_budget(device: torch.device, config: RunnerConfig) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = int(total * (config.gpu_memory_utilization or GPU_SHARE))
        return max(0, min(free, share - torch.cuda.memory_reserved(device)) - GPU_STEP_BYTES)
    # MPS backs the whole pool at once, out of the same RAM.
    return spare_ram() // (2 if device.type == "cpu" else 4)
