"""Qwen 2 and 2.5: Llama with biases on the queries, keys and values."""

from ..ops import Head, Linear, Norm, Op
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


def qwen2(config: Config) -> Head:
    epsilon, rotation = config.rms_norm_eps, read_rotation(config)

    def attention(x: Op, name: str, index: int) -> Op:
        q, k, v = project_qkv(x, name, config, bias=True)
        window = read_window(config, config.layer_types[index])
        return Linear(attend(q, k, v, config, rotation, window), f"{name}.o_proj", x.width)

    def mlp(x: Op, name: str) -> Op:
        return gated_mlp(x, name, config.intermediate_size, config.hidden_act)

    x = embed(config)
    for index, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
    return lm_head(Norm(x, "model.norm", epsilon), config)
