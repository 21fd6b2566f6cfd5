"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from ..ops import Activation, Convolution, Head, Linear, Norm, NotCoveredError, Op
from .layers import Config, attend, embed, head_size, layers, lm_head, project_qkv, read_rotation


def lfm2(config: Config) -> Head:
    epsilon, rotation, inner = config.norm_eps, read_rotation(config), _mlp_size(config)

    def convolution(x: Op, name: str) -> Op:
        size, bias = x.width, config.conv_bias
        b, c, h = Linear(x, f"{name}.in_proj", 3 * size, bias).split(size, size, size)
        convolved = Convolution(b * h, f"{name}.conv", config.conv_L_cache, bias)
        return Linear(c * convolved, f"{name}.out_proj", size, bias)

    def attention(x: Op, name: str) -> Op:
        q, k, v = project_qkv(x, name, config)
        q = Norm(q, f"{name}.q_layernorm", epsilon, head_size(config))
        k = Norm(k, f"{name}.k_layernorm", epsilon, head_size(config))
        return Linear(attend(q, k, v, config, rotation), f"{name}.out_proj", x.width)

    def mlp(x: Op, name: str) -> Op:
        gate, up = Linear(x, f"{name}.w1", inner), Linear(x, f"{name}.w3", inner)
        return Linear(Activation(gate, "silu") * up, f"{name}.w2", x.width)

    x = embed(config)
    for index, layer in layers(config):
        normed = Norm(x, f"{layer}.operator_norm", epsilon)
        match config.layer_types[index]:
            case "conv":
                x += convolution(normed, f"{layer}.conv")
            case "full_attention":
                x += attention(normed, f"{layer}.self_attn")
            case other:
                raise NotCoveredError(f"it has a layer of the type {other}")
        x += mlp(Norm(x, f"{layer}.ffn_norm", epsilon), f"{layer}.feed_forward")
    return lm_head(Norm(x, "model.embedding_norm", epsilon), config)


def _mlp_size(config: Config) -> int:
    size: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return size
