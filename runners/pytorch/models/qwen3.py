"""Qwen 3: Llama with a norm on each head of the queries and keys, and an MLP or experts."""

from ..ops import AddImageFeatures, Experts, Head, Linear, Norm, Op
from .layers import (
    Config,
    attend,
    embed,
    gated_mlp,
    head_size,
    layers,
    lm_head,
    project_qkv,
    read_function,
    read_rotation,
    read_window,
)


def qwen3(config: Config, deepstack_layers: int = 0) -> Head:
    """In Qwen3-VL, the first `deepstack_layers` each add more of an image's features."""
    epsilon, rotation = config.rms_norm_eps, read_rotation(config)

    def attention(x: Op, name: str, index: int) -> Op:
        q, k, v = project_qkv(x, name, config, config.attention_bias)
        q = Norm(q, f"{name}.q_norm", epsilon, head_size(config))
        k = Norm(k, f"{name}.k_norm", epsilon, head_size(config))
        attended = attend(q, k, v, config, rotation, _window(config, index))
        return Linear(attended, f"{name}.o_proj", x.width, config.attention_bias)

    def mlp(x: Op, name: str, index: int) -> Op:
        if not _has_experts(config, index):
            return gated_mlp(x, name, config.intermediate_size, config.hidden_act)
        return Experts(
            x,
            Linear(x, f"{name}.gate", config.num_experts),
            f"{name}.experts",
            config.moe_intermediate_size,
            config.num_experts_per_tok,
            read_function(config.hidden_act),
            renormalize=config.model_type != "qwen3_moe" or config.norm_topk_prob,
        )

    x = embed(config)
    for index, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp", index)
        if index < deepstack_layers:
            x = AddImageFeatures(x, part=index + 1)
    return lm_head(Norm(x, "model.norm", epsilon), config)


def _window(config: Config, index: int) -> int | None:
    if config.model_type == "qwen3":
        return read_window(config, config.layer_types[index])
    return read_window(config) if config.model_type == "qwen3_moe" else None


def _has_experts(config: Config, index: int) -> bool:
    if "moe" not in config.model_type or index in config.mlp_only_layers:
        return False
    return bool(config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0)
