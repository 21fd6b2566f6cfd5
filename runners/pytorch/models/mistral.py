"""Mistral: Llama with a sliding window.

Ministral has the window in some layers only, Ministral 3 scales queries by their position, and
Mixtral has experts in place of the MLP.
"""

from ..ops import Experts, Head, Linear, Norm, Op, PositionScale
from .layers import (
    Config,
    attend,
    embed,
    gated_mlp,
    layers,
    lm_head,
    project_qkv,
    read_function,
    read_rotation,
    read_window,
)


def mistral(config: Config) -> Head:
    epsilon, rotation, rope = config.rms_norm_eps, read_rotation(config), config.rope_parameters

    def attention(x: Op, name: str, index: int) -> Op:
        q, k, v = project_qkv(x, name, config)
        if config.model_type == "ministral3":
            period = rope["original_max_position_embeddings"]
            q = PositionScale(q, float(rope["llama_4_scaling_beta"]), period)
        is_mixed = config.model_type == "ministral"
        window = read_window(config, config.layer_types[index] if is_mixed else "sliding_attention")
        return Linear(attend(q, k, v, config, rotation, window), f"{name}.o_proj", x.width)

    def mlp(x: Op, name: str) -> Op:
        inner = config.intermediate_size
        if config.model_type != "mixtral":
            return gated_mlp(x, name, inner, config.hidden_act)
        scores = Linear(x, f"{name}.gate", config.num_local_experts)
        function = read_function(config.hidden_act)
        return Experts(x, scores, f"{name}.experts", inner, config.num_experts_per_tok, function)

    x = embed(config)
    for index, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
    return lm_head(Norm(x, "model.norm", epsilon), config)
