"""What a model folder says of itself, read without loading any weights."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, first_line

from ..networks import why_no_text

DEFAULT_CONTEXT = 2048

_CONTEXT_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "context_length",
    "max_target_positions",
    "max_decoder_position_embeddings",
)


def read_architecture(config: RunnerConfig) -> PreTrainedConfig:
    if not (Path(config.model) / "config.json").is_file():
        raise StartupError(f"The model in {config.model} has no config.json")
    try:
        architecture: PreTrainedConfig = AutoConfig.from_pretrained(
            config.model, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:
        raise load_error(config, error) from error
    return architecture


def load_error(
    config: RunnerConfig, error: Exception, architecture: PreTrainedConfig | None = None
) -> StartupError:
    reason = first_line(error)
    if architecture and "Unrecognized configuration class" in reason:
        reason = why_no_text(architecture)
    elif "trust_remote_code" in str(error):
        reason = "it brings its own code, which runs only with TOKENLINE_TRUST_REMOTE_CODE=true"
    elif isinstance(error, pickle.UnpicklingError):
        reason = "its pickled weights are damaged, or hold more than tensors"
    how = " with this TOKENLINE_DEVICE_MAP" if config.device_map else ""
    return StartupError(f"The model in {config.model} cannot be loaded{how}: {reason}")


def stated_size(text: PreTrainedConfig, *names: str) -> int | None:
    """The first of these fields that holds one positive number for the whole model."""
    for name in names:
        with contextlib.suppress(RuntimeError):  # the value differs from layer to layer
            if isinstance(value := getattr(text, name, None), int) and value > 0:
                return value
    return None


def context_length(architecture: PreTrainedConfig, wanted: int | None) -> int:
    """`wanted`, or the model's own limit. A model that has none takes any length asked for."""
    text = architecture.get_text_config(decoder=True)
    own = stated_size(text, *_CONTEXT_NAMES)
    # T5's positions are relative: its figure is only the length that it was trained on.
    if own is None or hasattr(text, "relative_attention_num_buckets"):
        return wanted or own or DEFAULT_CONTEXT
    for rope in _ropes(text):
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            own = max(own, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if wanted and wanted > own:
        raise StartupError(
            f"TOKENLINE_MAX_MODEL_LEN={wanted} is more than the model's context of {own} tokens"
        )
    return wanted or own


def rope_switch(architecture: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE changes its frequencies, and so every key cached before.

    Dynamic rope changes them too, but only past the length that `context_length` allows.
    """
    ropes = _ropes(architecture.get_text_config(decoder=True))
    switching = (rope for rope in ropes if rope.get("rope_type") == "longrope")
    return next((rope["original_max_position_embeddings"] for rope in switching), None)


def _ropes(text: PreTrainedConfig) -> list[dict[str, Any]]:
    """A config has one set of rope parameters, or one for each type of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]
