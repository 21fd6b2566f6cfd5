"""gpt-oss: attention with sinks, a window in every other layer, and experts with clamped SwiGLU."""

from ..ops import ClampedSwiglu, Experts, Head, Linear, Norm, Op
from .layers import Config, attend, embed, layers, lm_head, project_qkv, read_rotation, read_window


def gpt_oss(config: Config) -> Head:
    epsilon, rotation = config.rms_norm_eps, read_rotation(config)
    # Older versions of transformers have these two in the model's code.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)

    def attention(x: Op, name: str, index: int) -> Op:
        q, k, v = project_qkv(x, name, config, config.attention_bias)
        window = read_window(config, config.layer_types[index])
        attended = attend(q, k, v, config, rotation, window, sinks=f"{name}.sinks")
        return Linear(attended, f"{name}.o_proj", x.width, config.attention_bias)

    def mlp(x: Op, name: str) -> Op:
        scores = Linear(x, f"{name}.router", config.num_local_experts, bias=True)
        inner, top_k = config.intermediate_size, config.num_experts_per_tok
        function = ClampedSwiglu(alpha, limit)
        return Experts(x, scores, f"{name}.experts", inner, top_k, function, bias=True)

    x = embed(config)
    for index, layer in layers(config):
        x += attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += mlp(Norm(x, f"{layer}.post_attention_layernorm", epsilon), f"{layer}.mlp")
    return lm_head(Norm(x, "model.norm", epsilon), config)
