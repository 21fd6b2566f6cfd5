"""Qwen3.5: Gated DeltaNet in most layers, gated attention in the rest, and an MLP or experts."""

from ..ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    Head,
    Linear,
    Norm,
    NotCoveredError,
    Op,
    Rotation,
)
from .layers import Config, attend, embed, gated_mlp, layers, lm_head, read_function, read_rotation


def qwen3_5(config: Config) -> Head:
    rotation = read_rotation(config, partial=True)
    x = embed(config)
    for index, layer in layers(config):
        normed = _norm(x, f"{layer}.input_layernorm", config)
        match config.layer_types[index]:
            case "linear_attention":
                x += _delta_net(normed, f"{layer}.linear_attn", config)
            case "full_attention":
                x += _gated_attention(normed, f"{layer}.self_attn", config, rotation)
            case other:
                raise NotCoveredError(f"it has a layer of the type {other}")
        x += _mlp(_norm(x, f"{layer}.post_attention_layernorm", config), f"{layer}.mlp", config)
    return lm_head(_norm(x, "model.norm", config), config)


def _norm(x: Op, name: str, config: Config, size: int | None = None) -> Op:
    return Norm(x, name, config.rms_norm_eps, size, offset=1.0)


def _delta_net(x: Op, name: str, config: Config) -> Op:
    heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * value_dim
    qkv = Linear(x, f"{name}.in_proj_qkv", 2 * keys + values)
    gate = Linear(x, f"{name}.in_proj_z", values)
    b, a = Linear(x, f"{name}.in_proj_b", heads), Linear(x, f"{name}.in_proj_a", heads)
    convolved = Convolution(qkv, f"{name}.conv1d", config.linear_conv_kernel_dim)
    q, k, v = Activation(convolved, read_function(config.hidden_act)).split(keys, keys, values)
    recalled = DeltaRule(v, q, k, a, b, name, config.linear_key_head_dim)
    normed = Norm(recalled, f"{name}.norm", config.rms_norm_eps, value_dim)
    return Linear(normed * Activation(gate, "silu"), f"{name}.out_proj", x.width)


def _gated_attention(x: Op, name: str, config: Config, rotation: Rotation) -> Op:
    heads, size, bias = config.num_attention_heads, config.head_dim, config.attention_bias
    q_and_gate = Linear(x, f"{name}.q_proj", 2 * heads * size, bias)
    k = Linear(x, f"{name}.k_proj", config.num_key_value_heads * size, bias)
    v = Linear(x, f"{name}.v_proj", config.num_key_value_heads * size, bias)
    q, gate = q_and_gate.split(size, size, groups=heads)
    q = _norm(q, f"{name}.q_norm", config, size)
    attended = attend(q, _norm(k, f"{name}.k_norm", config, size), v, config, rotation)
    return Linear(attended * Activation(gate, "sigmoid"), f"{name}.o_proj", x.width, bias)


def _mlp(x: Op, name: str, config: Config) -> Op:
    activation = config.hidden_act
    if config.model_type == "qwen3_5_text":
        return gated_mlp(x, name, config.intermediate_size, activation)
    scores = Linear(x, f"{name}.gate", config.num_experts)
    inner, top_k = config.moe_intermediate_size, config.num_experts_per_tok
    routed = Experts(x, scores, f"{name}.experts", inner, top_k, read_function(activation))
    inner = config.shared_expert_intermediate_size
    shared = gated_mlp(x, f"{name}.shared_expert", inner, activation)
    return routed + shared * Activation(Linear(x, f"{name}.shared_expert_gate", 1), "sigmoid")
