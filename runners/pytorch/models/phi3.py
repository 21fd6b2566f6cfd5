"""Phi 3 and 4: Llama with fused projections, and LongRoPE on all or part of each head."""

from ..ops import Activation, Head, Linear, Norm, Op
from .layers import (
    Config,
    attend,
    embed,
    head_size,
    layers,
    lm_head,
    read_function,
    read_rotation,
    read_window,
)


def phi3(config: Config) -> Head:
    epsilon, rotation = config.rms_norm_eps, read_rotation(config, partial=True)

    def attention(x: Op, name: str) -> Op:
        queries = config.num_attention_heads * head_size(config)
        keys = config.num_key_value_heads * head_size(config)
        q, k, v = Linear(x, f"{name}.qkv_proj", queries + 2 * keys).split(queries, keys, keys)
        attended = attend(q, k, v, config, rotation, read_window(config))
        return Linear(attended, f"{name}.o_proj", x.width)

    def mlp(x: Op, name: str) -> Op:
        inner = config.intermediate_size
        gate, up = Linear(x, f"{name}.gate_up_proj", 2 * inner).split(inner, inner)
        gated = Activation(gate, read_function(config.hidden_act)) * up
        return Linear(gated, f"{name}.down_proj", x.width)

    x = embed(config)
    for _, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn")
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
    return lm_head(Norm(x, "model.norm", epsilon), config)
