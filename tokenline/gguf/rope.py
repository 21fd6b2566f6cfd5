"""Builds transformers' `rope_parameters` from a GGUF's metadata."""

import math
from typing import Any

from tokenline.errors import shown
from tokenline.gguf.header import GgufError
from tokenline.gguf.model import GgufModel

Rope = dict[str, Any]


def read_rope(model: GgufModel) -> Rope:
    rope: Rope = {"rope_type": "default", "rope_theta": model.get("{}.rope.freq_base", 1e4)}
    kind = model.get("{}.rope.scaling.type", "linear")
    factor = model.get("{}.rope.scaling.factor", model.get("{}.rope.scale_linear", 0.0))
    original = "{}.rope.scaling.original_context_length"
    context = model.size("{}.context_length")
    if "rope_factors_long.weight" in model.tensors and "rope_factors_short.weight" in model.tensors:
        return rope | {
            "rope_type": "longrope",
            "short_factor": model.tensors["rope_factors_short.weight"].floats(),
            "long_factor": model.tensors["rope_factors_long.weight"].floats(),
            "original_max_position_embeddings": model.size(original),
            "factor": context / model.size(original),
            **_optional(model, attention_factor="{}.rope.scaling.attn_factor"),
        }
    if "rope_freqs.weight" in model.tensors:
        # Llama 3's scaling is stored as a divisor for each frequency. That is a LongRoPE which
        # never switches.
        divisors = model.tensors["rope_freqs.weight"].floats()
        return rope | {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "original_max_position_embeddings": context,
            "factor": 1.0,
        }
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return rope
    if kind == "linear":
        return rope | {"rope_type": "linear", "factor": factor}
    if kind != "yarn" or factor < 1:
        raise GgufError(f"its rope scaling is {shown(kind)}, with the factor {factor:g}")
    rope |= _optional(
        model,
        attention_factor="{}.rope.scaling.yarn_attn_factor",
        beta_fast="{}.rope.scaling.yarn_beta_fast",
        beta_slow="{}.rope.scaling.yarn_beta_slow",
        mscale_all_dim="{}.rope.scaling.yarn_log_multiplier",
    )
    return rope | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": model.size_or(original, context),
        "truncate": model.get("{}.rope.scaling.yarn_truncate", model.architecture != "gpt-oss"),
        **({"mscale": 1.0} if "mscale_all_dim" in rope else {}),
    }


def _optional(model: GgufModel, **keys: str) -> Rope:
    return {name: model.require(key, float) for name, key in keys.items() if key in model}


def partial_rope(rope: Rope, rotary_dim: int, head_dim: int) -> Rope:
    """Return `rope` for heads of which only the first `rotary_dim` features are rotated."""
    share = rotary_dim / head_dim
    # transformers rounds `head_dim * share` down, so a rounding error could lose a feature.
    is_short = int(head_dim * share) < rotary_dim
    return rope | {"partial_rotary_factor": math.nextafter(share, 2) if is_short else share}
