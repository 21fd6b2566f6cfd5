"""From the settings to a batcher that is ready for jobs, and an encoder for their images."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tokenline.contract import ModelInfo, RunnerConfig
from tokenline.errors import StartupError

from ..images import why_no_images
from .draft import draft_config, load_draft
from .loop.batcher import Batcher
from .loop.draft_model import DraftModel
from .loop.memory import make_caches
from .loop.overlap import make_batcher
from .loop.policy import make_policy
from .model import Model

if TYPE_CHECKING:
    from .vision.encoder import ImageEncoder

logger = logging.getLogger("tokenline")


class Started(NamedTuple):
    """What the runner works with once its models are loaded."""

    batcher: Batcher
    info: ModelInfo
    image_encoder: "ImageEncoder | None"


def start_up(
    config: RunnerConfig, load: Callable[[RunnerConfig], Model], stack: contextlib.ExitStack
) -> Started:
    """Load the models, which `stack` will close, and give them their caches."""
    for_draft = draft_config(config) if config.draft_model else None  # refuses before loading
    model = stack.enter_context(contextlib.closing(load(config)))
    draft = None
    if for_draft:
        draft = stack.enter_context(contextlib.closing(load_draft(model, for_draft, load)))
        logger.info("Draft model: %s.", draft.description)
    encoder, reason = _load_image_encoder(config, model)  # before the caches take a GPU's memory
    if encoder:
        stack.callback(encoder.close)
    image_tokens = encoder.longest_bidirectional_run if encoder else 0
    memory, caches, info = make_caches(model, config, draft, image_tokens)
    logger.info("PyTorch runner: %s; KV cache of %d tokens.", model.description, caches.num_tokens)
    policy = make_policy(model, config)
    drafts = DraftModel(draft, policy) if draft else None
    batcher = make_batcher(model, memory, caches, policy, drafts)
    if encoder:
        encoder.is_model_busy = lambda: bool(batcher.scheduler.running)
    return Started(batcher, dataclasses.replace(info, why_no_images=reason), encoder)


def _load_image_encoder(
    config: RunnerConfig, model: Model
) -> tuple["ImageEncoder | None", str | None]:
    """The encoder, or else the reason that there is none."""
    if reason := why_no_images(config):
        return None, reason
    from .vision.load import load_encoder  # imports transformers' model code, which takes seconds

    loaded = load_encoder(config, model)
    return (None, loaded) if isinstance(loaded, str) else (loaded, None)


def refuse_vllm_settings(config: RunnerConfig) -> None:
    is_set = {
        "TENSOR_PARALLEL_SIZE": config.tensor_parallel_size != 1,
        "PIPELINE_PARALLEL_SIZE": config.pipeline_parallel_size != 1,
        "VLLM_ARGS": bool(config.vllm_args),
    }
    for name, given in is_set.items():
        if given:
            raise StartupError(f"TOKENLINE_{name} needs TOKENLINE_BACKEND=vllm")
