"""Builds the image encoder for a model, or says why the model is served for text alone."""

import logging

from transformers import PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import first_line

from ...images import NOT_LOADED
from ..architecture import read_architecture
from ..fallback.base import FallbackModel
from ..model import Model
from ..prompt_images import ImageAttention
from .encoder import ImageEncoder
from .processor import Processor
from .tower import load_tower

# The models whose way of joining images and text is known here.
MODEL_TYPES = {
    "gemma3",
    "gemma4",
    "idefics3",
    "llava",
    "llava_next",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
}

logger = logging.getLogger("tokenline")


def load_encoder(config: RunnerConfig, model: Model) -> ImageEncoder | str:
    """The encoder, or a value for `ModelInfo.why_no_images`."""
    architecture = read_architecture(config)
    if architecture.model_type not in MODEL_TYPES:
        return f"the pytorch backend reads no images for the model type {architecture.model_type}"
    attention = _attention_in_images(architecture)
    if isinstance(model, FallbackModel):
        if attention not in model.image_attentions:
            return "this model's attention within images needs a faster path than it is on"
    else:  # a graph reads its own quantized weights, and transformers may lack the means
        for each in (architecture, architecture.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
    try:
        processor = Processor(config.model, architecture)
        tower = load_tower(config.model, architecture, model.device, config.dtype)
    except Exception as error:
        logger.warning(
            "Only text is served, as the vision part did not load: %s", first_line(error)
        )
        logger.debug("The vision part did not load.", exc_info=True)
        return NOT_LOADED
    return ImageEncoder(processor, tower, attention, config.image_cache_bytes)


def _attention_in_images(architecture: PreTrainedConfig) -> ImageAttention:
    if architecture.model_type == "gemma3":
        return ImageAttention.BIDIRECTIONAL
    text = architecture.get_text_config(decoder=True)
    if getattr(text, "use_bidirectional_attention", None) == "vision":
        return ImageAttention.BIDIRECTIONAL_IN_WINDOWS
    return ImageAttention.CAUSAL
