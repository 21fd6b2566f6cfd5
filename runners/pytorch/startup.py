"""From the settings to a batcher that is ready for jobs."""

import contextlib
import logging
from collections.abc import Callable

from tokenline.contract import ModelInfo, RunnerConfig
from tokenline.errors import StartupError

from .draft import draft_config, load_draft
from .loop.batcher import Batcher
from .loop.draft_model import DraftModel
from .loop.memory import make_cache
from .loop.overlap import make_batcher
from .loop.policy import make_policy
from .model import Model

logger = logging.getLogger("tokenline")


def build_batcher(
    config: RunnerConfig, load: Callable[[RunnerConfig], Model], stack: contextlib.ExitStack
) -> tuple[Batcher, ModelInfo]:
    """Load the models, which `stack` will close, and give them their caches."""
    for_draft = draft_config(config) if config.draft_model else None  # refuses before loading
    model = stack.enter_context(contextlib.closing(load(config)))
    draft = None
    if for_draft:
        draft = stack.enter_context(contextlib.closing(load_draft(model, for_draft, load)))
        logger.info("Draft model: %s.", draft.description)
    memory, caches, info = make_cache(model, config, draft)
    logger.info("PyTorch runner: %s; KV cache of %d tokens.", model.description, caches.num_tokens)
    policy = make_policy(model, config)
    drafts = DraftModel(draft, policy) if draft else None
    return make_batcher(model, memory, caches, policy, drafts), info


def refuse_vllm_settings(config: RunnerConfig) -> None:
    is_set = {
        "TENSOR_PARALLEL_SIZE": config.tensor_parallel_size != 1,
        "PIPELINE_PARALLEL_SIZE": config.pipeline_parallel_size != 1,
        "VLLM_ARGS": bool(config.vllm_args),
    }
    for name, given in is_set.items():
        if given:
            raise StartupError(f"TOKENLINE_{name} needs TOKENLINE_BACKEND=vllm")
