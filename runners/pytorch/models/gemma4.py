"""Gemma 4: Gemma 3's block, with an embedding for each layer, shared keys and values, and experts.

Its global layers have heads of their own size and number. The unified model has neither
per-layer embeddings nor experts, and its config lacks their fields.
"""

from ..ops import (
    Activation,
    Attention,
    Embed,
    Experts,
    Head,
    KeyValues,
    Linear,
    Norm,
    NotCoveredError,
    Op,
    Rope,
    Scale,
)
from .layers import (
    Config,
    embed,
    gated_mlp,
    layers,
    lm_head,
    read_function,
    read_rotation,
    read_window,
)


def gemma4(config: Config) -> Head:
    epsilon, function = config.rms_norm_eps, read_function(config.hidden_activation)
    by_kind = {kind: config.per_layer_config[kind] for kind in set(config.layer_types)}
    rotations = {kind: read_rotation(sizes, kind) for kind, sizes in by_kind.items()}
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    caches: dict[str, KeyValues] = {}  # the latest of each kind of layer

    def attention(x: Op, name: str, index: int) -> Op:
        kind, bias = config.layer_types[index], config.attention_bias
        size, kv_heads = by_kind[kind].head_dim, by_kind[kind].num_key_value_heads
        q = Linear(x, f"{name}.q_proj", config.num_attention_heads * size, bias)
        if index < first_sharing:
            k = v = Linear(x, f"{name}.k_proj", kv_heads * size, bias)
            if kind == "sliding_attention" or not config.attention_k_eq_v:
                v = Linear(x, f"{name}.v_proj", kv_heads * size, bias)
            keys = Rope(Norm(k, f"{name}.k_norm", epsilon, size), rotations[kind], size)
            values = Norm(v, None, epsilon, size)
            caches[kind] = KeyValues(keys, values, size, read_window(config, kind))
        queries = Rope(Norm(q, f"{name}.q_norm", epsilon, size), rotations[kind], size)
        return Linear(Attention(queries, caches[kind], scale=1.0), f"{name}.o_proj", x.width, bias)

    def feed_forward(x: Op, layer: str, index: int) -> Op:
        is_wide = config.use_double_wide_mlp and index >= first_sharing
        inner = config.intermediate_size * (2 if is_wide else 1)
        normed = Norm(x, f"{layer}.pre_feedforward_layernorm", epsilon)
        y = gated_mlp(normed, f"{layer}.mlp", inner, config.hidden_activation)
        if not getattr(config, "enable_moe_block", False):
            return y
        routing = Scale(Norm(x, None, epsilon), x.width**-0.5, f"{layer}.router.scale", x.width)
        routed = Experts(
            Norm(x, f"{layer}.pre_feedforward_layernorm_2", epsilon),
            Linear(routing, f"{layer}.router.proj", config.num_experts),
            f"{layer}.experts",
            config.moe_intermediate_size,
            config.top_k_experts,
            function,
            expert_scales=f"{layer}.router.per_expert_scale",
        )
        y = Norm(y, f"{layer}.post_feedforward_layernorm_1", epsilon)
        return y + Norm(routed, f"{layer}.post_feedforward_layernorm_2", epsilon)

    x = embed(config) * config.hidden_size**0.5
    layer_inputs = _layer_inputs(x, config)
    for index, layer in layers(config):
        y = attention(Norm(x, f"{layer}.input_layernorm", epsilon), f"{layer}.self_attn", index)
        x += Norm(y, f"{layer}.post_attention_layernorm", epsilon)
        x += Norm(feed_forward(x, layer, index), f"{layer}.post_feedforward_layernorm", epsilon)
        if layer_inputs:
            own = layer_inputs[index]
            gate = Activation(Linear(x, f"{layer}.per_layer_input_gate", own.width), function)
            y = Linear(gate * own, f"{layer}.per_layer_projection", x.width)
            x += Norm(y, f"{layer}.post_per_layer_input_norm", epsilon)
        x = Scale(x, tensor=f"{layer}.layer_scalar")
    return lm_head(Norm(x, "model.norm", epsilon), config, softcap=config.final_logit_softcapping)


def _layer_inputs(x: Op, config: Config) -> list[Op]:
    """For each layer, a small embedding of the token plus a projection of its main one."""
    size, count = getattr(config, "hidden_size_per_layer_input", 0), config.num_hidden_layers
    if not size:
        return []
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise NotCoveredError("some of its tokens have no per-layer embedding")
    own = Embed(
        "model.embed_tokens_per_layer",
        config.vocab_size_per_layer_input,
        count * size,
        image_id=config.pad_token_id or 0,
    )
    y = Linear(x, "model.per_layer_model_projection", count * size) * x.width**-0.5
    y = Norm(y, "model.per_layer_projection_norm", config.rms_norm_eps, size)
    mixed: Op = (y + own * size**0.5) * 2**-0.5
    return mixed.split(*[size] * count)
