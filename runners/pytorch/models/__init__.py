"""The model families. Each is a function from a transformers config to the operations it runs."""

import dataclasses
import functools
from collections.abc import Callable

from transformers import PreTrainedConfig

from ..checkpoints.affine import affine_reader
from ..graph import Graph
from ..ops import Head, NotCoveredError
from .gemma3 import gemma3
from .gemma4 import gemma4
from .gpt_oss import gpt_oss
from .granite import granite
from .layers import EMBEDDING, Config
from .lfm2 import lfm2
from .llama import llama
from .mistral import mistral
from .phi3 import phi3
from .qwen2 import qwen2
from .qwen3 import qwen3
from .qwen3_5 import qwen3_5
from .smollm3 import smollm3

# By the `model_type` of the text model.
FAMILIES: dict[str, Callable[[Config], Head]] = {
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "lfm2": lfm2,
    "llama": llama,
    "ministral": mistral,
    "ministral3": mistral,
    "mistral": mistral,
    "mixtral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_vl_text": qwen2,
    "qwen2_5_vl_text": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "qwen3_vl_text": qwen3,
    "qwen3_vl_moe_text": qwen3,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "smollm3": smollm3,
}
# Image-and-text models that pass text through their language model unchanged.
IMAGE_AND_TEXT = {
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "lfm2_vl",
    "llava",
    "llava_next",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "smolvlm",
}
# These scale or cap the logits as their language model does. The others bring a plain head.
_KEEP_THE_HEAD = {"gemma4", "gemma4_unified", "llava_next"}


def build_graph(architecture: PreTrainedConfig) -> Graph:
    """Return the graph of a model or of its text part, or raise `NotCoveredError`."""
    has_towers = architecture.model_type in IMAGE_AND_TEXT
    text = architecture.get_text_config(decoder=True) if has_towers else architecture
    if text.model_type not in FAMILIES:
        raise NotCoveredError(f"its model type, {text.model_type}, has no family file")
    for config in (architecture, text):
        _refuse_what_no_family_runs(config)
    try:
        head = _family(architecture, text)(text)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise NotCoveredError(f"its config cannot be read ({error!r})") from error
    if has_towers and getattr(architecture, "tie_word_embeddings", False):
        head = dataclasses.replace(head, tied_to=EMBEDDING)
    if has_towers and architecture.model_type not in _KEEP_THE_HEAD:
        head = dataclasses.replace(head, scale=1.0, softcap=None)
    return Graph(head)


def _family(architecture: Config, text: Config) -> Callable[[Config], Head]:
    if architecture.model_type in ("qwen3_vl", "qwen3_vl_moe"):
        depths = architecture.vision_config.deepstack_visual_indexes
        return functools.partial(qwen3, deepstack_layers=len(depths))
    return FAMILIES[text.model_type]


def _refuse_what_no_family_runs(config: Config) -> None:
    own_classes = getattr(config, "auto_map", None) or {}
    is_foreign = not type(config).__module__.startswith("transformers.")
    if is_foreign or any(name.startswith("AutoModelFor") for name in own_classes):
        raise NotCoveredError("it brings its own code")
    if quantization := getattr(config, "quantization_config", None):
        fields = quantization if isinstance(quantization, dict) else {}
        is_mxfp4 = (config.model_type, fields.get("quant_method")) == ("gpt_oss", "mxfp4")
        if not (is_mxfp4 or affine_reader(fields)):  # which `Checkpoint` reads
            raise NotCoveredError("its weights are quantized in a form that has no kernels")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise NotCoveredError("its attention is not causal")
    if getattr(config, "is_heterogeneous", False) and FAMILIES.get(config.model_type) is not gemma4:
        raise NotCoveredError("its config differs from layer to layer")
