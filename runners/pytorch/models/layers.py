"""The pieces that families share."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..architecture import context_length
from ..ops import (
    Activation,
    Attention,
    Embed,
    Function,
    Head,
    KeyValues,
    Linear,
    NotCoveredError,
    Op,
    Rope,
    Rotation,
)

Config = Any  # transformers' config of a text model; its fields vary with the family

EMBEDDING = "model.embed_tokens"
_FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Dynamic rope changes only past the model's own context, which no request may outgrow.
_SCALED_ROPES = ("linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
# The models with multimodal rope, and the sections that they have unless their config says.
_MROPE_SECTIONS = {
    "qwen2_vl_text": (16, 24, 24),
    "qwen2_5_vl_text": (16, 24, 24),
    "qwen3_vl_text": (24, 20, 20),
    "qwen3_vl_moe_text": (24, 20, 20),
    "qwen3_5_text": (11, 11, 10),
    "qwen3_5_moe_text": (11, 11, 10),
}


def embed(config: Config) -> Op:
    return Embed(EMBEDDING, config.vocab_size, config.hidden_size)


def lm_head(x: Op, config: Config, scale: float = 1.0, softcap: float | None = None) -> Head:
    tied_to = EMBEDDING if getattr(config, "tie_word_embeddings", False) else None
    return Head(x, "lm_head", config.vocab_size, tied_to=tied_to, scale=scale, softcap=softcap)


def layers(config: Config) -> list[tuple[int, str]]:
    """Return the index and the module name of each layer."""
    if config.num_hidden_layers < 1:
        raise NotCoveredError("it has no layers")
    return [(index, f"model.layers.{index}") for index in range(config.num_hidden_layers)]


def head_size(config: Config) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def read_function(name: str) -> Function:
    if name not in _FUNCTIONS:
        raise NotCoveredError(f"its activation is {name}")
    return _FUNCTIONS[name]


def read_window(config: Config, layer_type: str = "sliding_attention") -> int | None:
    """Return the sliding window of a type of layer, or None if it sees the whole context."""
    if layer_type not in ("full_attention", "sliding_attention"):
        raise NotCoveredError(f"it has a layer of the type {layer_type}")
    window: int | None = config.sliding_window if layer_type == "sliding_attention" else None
    return window if window and window < context_length(config, None) else None


def read_rotation(config: Config, layer_type: str | None = None, partial: bool = False) -> Rotation:
    """Return the RoPE of a model, or of one type of its layers.

    `partial` says that the family may rotate only a part of each head.
    """
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, size = rope.get("rope_type"), head_size(config)
    if kind == "default":
        rotary_dim = int(size * rope.get("partial_rotary_factor", 1.0)) if partial else size
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        axes = _rope_axes(config, len(exponents))
        return Rotation(1.0 / rope["rope_theta"] ** exponents, axes=axes)
    if kind not in _SCALED_ROPES:
        raise NotCoveredError(f"its rope type is {kind}")
    compute: Any = ROPE_INIT_FUNCTIONS[kind]
    frequencies, scale = compute(config, layer_type=layer_type)
    if not partial and 2 * len(frequencies) != size:
        raise NotCoveredError("its rope turns only part of a head")
    # Llama 3's scaling comes from a GGUF as a LongRoPE that never switches.
    if kind != "longrope" or rope["short_factor"] == rope["long_factor"]:
        return Rotation(frequencies, scale, axes=_rope_axes(config, len(frequencies)))
    switch = rope["original_max_position_embeddings"]
    long_frequencies, _ = compute(config, seq_len=switch + 1, layer_type=layer_type)
    return Rotation(
        frequencies, scale, switch, long_frequencies, _rope_axes(config, len(frequencies))
    )


def _rope_axes(config: Config, pairs: int) -> torch.Tensor | None:
    """Qwen's multimodal rope gives sections of the pairs to a token's time, row and column."""
    if config.model_type not in _MROPE_SECTIONS:
        return None
    sections = config.rope_parameters.get("mrope_section", _MROPE_SECTIONS[config.model_type])
    time, rows, columns = sections[:3]
    axes = torch.zeros(pairs, dtype=torch.int64)
    if config.model_type.startswith("qwen2"):
        axes[time : time + rows], axes[time + rows :] = 1, 2
    else:  # later models interleave the sections
        axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
    return axes


def project_qkv(x: Op, name: str, config: Config, bias: bool = False) -> tuple[Op, Op, Op]:
    size = head_size(config)
    return (
        Linear(x, f"{name}.q_proj", config.num_attention_heads * size, bias),
        Linear(x, f"{name}.k_proj", config.num_key_value_heads * size, bias),
        Linear(x, f"{name}.v_proj", config.num_key_value_heads * size, bias),
    )


def attend(
    q: Op,
    k: Op,
    v: Op,
    config: Config,
    rotation: Rotation | None,
    window: int | None = None,
    scale: float | None = None,
    sinks: str | None = None,
) -> Op:
    """Apply RoPE, store the keys and values, and attend to them."""
    size = head_size(config)
    if rotation:
        q, k = Rope(q, rotation, size), Rope(k, rotation, size)
    return Attention(
        q, KeyValues(k, v, size, window), size**-0.5 if scale is None else scale, sinks
    )


def gated_mlp(x: Op, name: str, inner: int, activation: str, bias: bool = False) -> Op:
    gate = Linear(x, f"{name}.gate_proj", inner, bias)
    up = Linear(x, f"{name}.up_proj", inner, bias)
    gated = Activation(gate, read_function(activation)) * up
    return Linear(gated, f"{name}.down_proj", x.width, bias)
