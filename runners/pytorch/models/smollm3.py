"""SmolLM3: Llama with no rope in some layers."""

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


def smollm3(config: Config) -> Head:
    epsilon, rotation = config.rms_norm_eps, read_rotation(config)

    def attention(x: Op, name: str, index: int) -> Op:
        q, k, v = project_qkv(x, name, config, config.attention_bias)
        has_rope = config.no_rope_layers[index]  # whatever its name says, 1 marks a layer with one
        window = read_window(config, config.layer_types[index])
        attended = attend(q, k, v, config, rotation if has_rope else None, window)
        return Linear(attended, f"{name}.o_proj", x.width, config.attention_bias)

    def mlp(x: Op, name: str) -> Op:
        return gated_mlp(x, name, config.intermediate_size, config.hidden_act, config.mlp_bias)

    x = embed(config)
    for index, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
    return lm_head(Norm(x, "model.norm", epsilon), config)
