"""Gemma 3: norms before and after each branch, and local and global layers with a rope each."""

from ..ops import Head, Linear, Norm, NotCoveredError, Op
from .layers import (
    Config,
    attend,
    embed,
    gated_mlp,
    layers,
    lm_head,
    project_qkv,
    read_rotation,
    read_window,
)


def gemma3(config: Config) -> Head:
    if config.attn_logit_softcapping:
        raise NotCoveredError("it caps its attention scores")
    rotations = {kind: read_rotation(config, kind) for kind in set(config.layer_types)}

    def norm(x: Op, name: str, size: int | None = None) -> Op:
        return Norm(x, name, config.rms_norm_eps, size, offset=1.0)

    def attention(x: Op, name: str, kind: str) -> Op:
        q, k, v = project_qkv(x, name, config, config.attention_bias)
        q = norm(q, f"{name}.q_norm", config.head_dim)
        k = norm(k, f"{name}.k_norm", config.head_dim)
        scale = config.query_pre_attn_scalar**-0.5
        attended = attend(q, k, v, config, rotations[kind], read_window(config, kind), scale)
        return Linear(attended, f"{name}.o_proj", x.width, config.attention_bias)

    x = embed(config) * config.hidden_size**0.5
    for index, layer in layers(config):
        y = norm(x, f"{layer}.input_layernorm")
        y = attention(y, f"{layer}.self_attn", config.layer_types[index])
        x += norm(y, f"{layer}.post_attention_layernorm")
        y = norm(x, f"{layer}.pre_feedforward_layernorm")
        y = gated_mlp(y, f"{layer}.mlp", config.intermediate_size, config.hidden_activation)
        x += norm(y, f"{layer}.post_feedforward_layernorm")
    return lm_head(norm(x, "model.norm"), config, softcap=config.final_logit_softcapping)
