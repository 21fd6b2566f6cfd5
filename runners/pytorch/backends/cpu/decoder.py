"""The one architecture that the kernels run, and how a config is read as it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
STATIC_ROPES = ("linear", "llama3", "yarn", "dynamic")  # dynamic: within the model's own context
NO_WINDOW = 1 << 40
EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens", "lm_head", "model.norm"
# The linear layers of a block. Those that share an input run as one.
FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
NORMS = ("input_layernorm", "post_attention_layernorm")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


class NotCoveredError(Exception):
    """Why a model must take the general path."""


def in_layer(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one per layer
    epsilon: float
    frequencies: Tensor  # [head_dim / 2]
    rope_scale: float
    biased: tuple[str, ...]
    has_head_norms: bool
    is_tied: bool

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each linear layer of a block."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = queries, keys, keys, self.hidden, *[self.intermediate] * 2, self.hidden
        inputs = *[self.hidden] * 3, queries, *[self.hidden] * 2, self.intermediate
        modules = [module for group in FUSED.values() for module in group]
        return dict(zip(modules, zip(outputs, inputs, strict=True), strict=True))

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        block: dict[str, tuple[int, ...]] = {f"{m}.weight": s for m, s in self.linears.items()}
        block |= {f"{module}.bias": self.linears[module][:1] for module in self.biased}
        block |= {f"{norm}.weight": (self.hidden,) for norm in NORMS}
        block |= {f"{norm}.weight": (self.head_dim,) for norm in HEAD_NORMS if self.has_head_norms}
        layers = range(len(self.windows))
        shapes = {in_layer(i, name): shape for i in layers for name, shape in block.items()}
        shapes |= {f"{name}.weight": (self.vocab_size, self.hidden) for name in (EMBEDDING, HEAD)}
        return shapes | {f"{LAST_NORM}.weight": (self.hidden,)}


def describe(config: Any) -> Decoder:
    """Read a transformers config, or raise `NotCoveredError`."""
    family = config.model_type
    if family not in FAMILIES or not type(config).__module__.startswith("transformers."):
        raise NotCoveredError(f"it is not one of {', '.join(FAMILIES)}")
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        raise NotCoveredError("it brings its own code")
    if getattr(config, "quantization_config", None):
        raise NotCoveredError("its weights are already quantized")
    if config.hidden_act not in ("silu", "swish"):
        raise NotCoveredError(f"its activation is {config.hidden_act}")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % kv_heads or not config.num_hidden_layers or not getattr(config, "is_causal", True):
        raise NotCoveredError("its attention is not causal attention in equal groups")

    rope = config.rope_parameters
    if rope.get("rope_type") == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, rope_scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    elif rope.get("rope_type") in STATIC_ROPES:
        frequencies, rope_scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    else:
        raise NotCoveredError(f"its rope type is {rope.get('rope_type')}")
    if 2 * len(frequencies) != head_dim:
        raise NotCoveredError("its rope turns only part of a head")

    slides = [family == "mistral"] * config.num_hidden_layers
    if family.startswith("qwen"):
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    biased: tuple[str, ...] = FUSED["qkv"] if family == "qwen2" else ()
    if family in ("llama", "qwen3") and config.attention_bias:
        biased += FUSED["qkv"] + FUSED["out"]
    if family == "llama" and config.mlp_bias:
        biased += FUSED["gate_up"] + FUSED["down"]
    windows = tuple((is_on and config.sliding_window) or NO_WINDOW for is_on in slides)
    if min(windows) < 1:
        raise NotCoveredError("its sliding window is negative")
    return Decoder(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=windows,
        epsilon=config.rms_norm_eps,
        frequencies=frequencies,
        rope_scale=rope_scale,
        biased=biased,
        has_head_norms=family == "qwen3",
        is_tied=config.tie_word_embeddings,
    )
