"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from ..ops import Head, Linear, Norm, Op
from .layers import Config, attend, embed, gated_mlp, layers, lm_head, project_qkv, read_rotation


def granite(config: Config) -> Head:
    epsilon, rotation = config.rms_norm_eps, read_rotation(config)

    def attention(x: Op, name: str) -> Op:
        q, k, v = project_qkv(x, name, config, config.attention_bias)
        attended = attend(q, k, v, config, rotation, scale=config.attention_multiplier)
        return Linear(attended, f"{name}.o_proj", x.width, config.attention_bias)

    def mlp(x: Op, name: str) -> Op:
        return gated_mlp(x, name, config.intermediate_size, config.hidden_act, config.mlp_bias)

    x = embed(config) * config.embedding_multiplier
    for _, layer in layers(config):
        y = attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn")
        x += y * config.residual_multiplier
        y = mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
        x += y * config.residual_multiplier
    return lm_head(Norm(x, "model.norm", epsilon), config, scale=1 / config.logits_scaling)
