"""Builds transformers' config for a GGUF, from its metadata and from which tensors it has."""

from collections.abc import Callable
from typing import Any

from tokenline.errors import shown
from tokenline.gguf.header import GgufError
from tokenline.gguf.model import GgufModel
from tokenline.gguf.rope import partial_rope, read_rope

Config = dict[str, Any]


def read_config(model: GgufModel) -> Config:
    """Return the content of `config.json`, or raise `GgufError`."""
    if model.architecture not in _FAMILIES:
        raise GgufError(
            f"its architecture is {shown(model.architecture)}, and tokenline reads GGUF files of "
            + ", ".join(_FAMILIES)
        )
    if "token_embd.weight" not in model.tensors:
        raise GgufError("it has no token_embd.weight")
    width, heads = model.size("{}.embedding_length"), model.size("{}.attention.head_count")
    shared = {
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": model.size_or("{}.feed_forward_length", width),
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": model.size_or("{}.attention.head_count_kv", heads),
        "head_dim": model.size_or("{}.attention.key_length", width // heads),
        "max_position_embeddings": model.size("{}.context_length"),
        "rms_norm_eps": model.require("{}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": any(model.layers_have("attn_output.bias")),
        "mlp_bias": any(model.layers_have("ffn_down.bias")),
        "rope_parameters": read_rope(model),
    }
    return shared | _FAMILIES[model.architecture](model, shared)


def _sliding_windows(model: GgufModel, period: int) -> Config:
    """Return which layers have a sliding window, and its size.

    The file gives a flag for each layer, or a period, or neither. With a period, every layer has a
    window except the last of each period. As in llama.cpp, a period of 0 never ends.
    """
    key = "{}.attention.sliding_window_pattern"
    if model.is_list(key):
        pattern = [bool(flag) for flag in model.by_layer(key)]
    else:
        period = model.get(key, period)
        pattern = [period == 0 or (index + 1) % period != 0 for index in range(model.num_layers)]
    window = model.get("{}.attention.sliding_window", 0)
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {"layer_types": kinds, "sliding_window": window or model.size("{}.context_length")}


def _experts(model: GgufModel) -> Config:
    return {
        "num_experts": model.size("{}.expert_count"),
        "num_experts_per_tok": model.size("{}.expert_used_count"),
        "moe_intermediate_size": model.size("{}.expert_feed_forward_length"),
    }


def _llama(model: GgufModel, shared: Config) -> Config:
    if model.get("{}.rope.dimension_count", shared["head_dim"]) != shared["head_dim"]:
        raise GgufError("its rope turns only part of a head")
    if model.get("{}.expert_count", 0):
        return {
            "model_type": "mixtral",
            "num_local_experts": model.size("{}.expert_count"),
            "num_experts_per_tok": model.size("{}.expert_used_count"),
        }
    if shared["attention_bias"] or shared["mlp_bias"]:
        return {"model_type": "llama"}
    if any(model.layers_have("attn_q.bias")):
        return {"model_type": "qwen2"}
    # transformers' Llama wants heads that divide its width.
    if shared["hidden_size"] % shared["num_attention_heads"]:
        return {"model_type": "mistral", "sliding_window": None}
    return {"model_type": "llama"}


def _mistral3(model: GgufModel, shared: Config) -> Config:
    if not (beta := model.get("{}.attention.temperature_scale", 0.0)):
        return {"model_type": "mistral", "sliding_window": None}
    rope = shared["rope_parameters"] | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _qwen3_moe(model: GgufModel, shared: Config) -> Config:
    has_dense_mlp = model.layers_have("ffn_down.weight")
    dense = [index for index, is_dense in enumerate(has_dense_mlp) if is_dense]
    own = {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": dense}
    return own | _experts(model)


def _qwen3_5(model: GgufModel, shared: Config) -> Config:
    value_heads = model.size("{}.ssm.time_step_rank")
    rotary_dim = model.size("{}.rope.dimension_count")
    is_recurrent = model.layers_have("ssm_a")
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent],
        "linear_conv_kernel_dim": model.size("{}.ssm.conv_kernel"),
        "linear_key_head_dim": model.size("{}.ssm.state_size"),
        "linear_num_key_heads": model.size("{}.ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": model.size("{}.ssm.inner_size") // value_heads,
        "rope_parameters": partial_rope(shared["rope_parameters"], rotary_dim, shared["head_dim"]),
    }


def _qwen3_5_moe(model: GgufModel, shared: Config) -> Config:
    inner = model.size("{}.expert_shared_feed_forward_length")
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": inner}
    return _qwen3_5(model, shared) | _experts(model) | own


def _gemma(model: GgufModel, global_rope: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": model.get("{}.rope.freq_base_swa", 1e4)}
    return _sliding_windows(model, period=6) | {
        "final_logit_softcapping": model.get("{}.final_logit_softcapping", 0.0) or None,
        "rope_parameters": {"sliding_attention": local, "full_attention": global_rope},
    }


def _gemma3(model: GgufModel, shared: Config) -> Config:
    # The file does not say that the 27B model, of 62 layers, scales its scores in another way.
    is_27b = model.num_layers == 62
    size = shared["hidden_size"] // shared["num_attention_heads"] if is_27b else shared["head_dim"]
    own = {"model_type": "gemma3_text", "query_pre_attn_scalar": size}
    return _gemma(model, shared["rope_parameters"]) | own


def _gemma4(model: GgufModel, shared: Config) -> Config:
    if "rope_freqs.weight" not in model.tensors:
        raise GgufError("it has no rope_freqs.weight")
    # The global layers' RoPE has a divisor of 1 for each pair that it rotates, and else a huge one.
    rotary_dim = 2 * shared["rope_parameters"]["short_factor"].count(1.0)
    rope = {"rope_type": "proportional", "rope_theta": shared["rope_parameters"]["rope_theta"]}
    config = _gemma(model, partial_rope(rope, rotary_dim, shared["head_dim"]))
    mlp_sizes = model.by_layer("{}.feed_forward_length")
    kinds = config["layer_types"]
    kv_heads = dict(zip(kinds, model.by_layer("{}.attention.head_count_kv"), strict=True))
    num_kv_shared = model.get("{}.attention.shared_kv_layers", 0)
    has_values = model.layers_have("attn_v.weight")[: model.num_layers - num_kv_shared]
    config |= {
        "model_type": "gemma4_text",
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] == 2 * mlp_sizes[0],
        "head_dim": model.size("{}.attention.key_length_swa"),
        "global_head_dim": shared["head_dim"],
        "num_key_value_heads": kv_heads.get("sliding_attention", shared["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get("full_attention"),
        "attention_k_eq_v": not all(has_values),
        "num_kv_shared_layers": num_kv_shared,
        "hidden_size_per_layer_input": model.get("{}.embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": shared["vocab_size"],
    }
    if any(model.layers_have("ffn_gate_inp.weight")):
        config |= _experts(model) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _phi3(model: GgufModel, shared: Config) -> Config:
    rotary_dim, rope = model.size("{}.rope.dimension_count"), shared["rope_parameters"]
    return {
        "model_type": "phi3",
        "sliding_window": model.get("{}.attention.sliding_window", 0) or None,
        "rope_parameters": partial_rope(rope, rotary_dim, shared["head_dim"]),
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", shared["max_position_embeddings"]
        ),
    }


def _granite(model: GgufModel, shared: Config) -> Config:
    return {
        "model_type": "granite",
        "attention_multiplier": model.get("{}.attention.scale", shared["head_dim"] ** -0.5),
        "embedding_multiplier": model.get("{}.embedding_scale", 1.0),
        "residual_multiplier": model.get("{}.residual_scale", 1.0),
        "logits_scaling": model.get("{}.logit_scale", 1.0),
    }


def _smollm3(model: GgufModel, shared: Config) -> Config:
    if (key := "{}.attention.rope_pattern") in model:
        return {"model_type": "smollm3", "no_rope_layers": list(map(int, model.by_layer(key)))}
    return {"model_type": "smollm3", "no_rope_layer_interval": 4}


def _lfm2(model: GgufModel, shared: Config) -> Config:
    is_convolution = model.layers_have("shortconv.conv.weight")
    return {
        "model_type": "lfm2",
        "layer_types": ["conv" if flag else "full_attention" for flag in is_convolution],
        "norm_eps": shared["rms_norm_eps"],
        "conv_L_cache": model.size("{}.shortconv.l_cache"),
        "conv_bias": any(model.layers_have("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
    }


def _gpt_oss(model: GgufModel, shared: Config) -> Config:
    return _sliding_windows(model, period=2) | {
        "model_type": "gpt_oss",
        "num_local_experts": model.size("{}.expert_count"),
        "num_experts_per_tok": model.size("{}.expert_used_count"),
        "intermediate_size": model.size("{}.expert_feed_forward_length"),
    }


# By `general.architecture`. Each gives what its family adds to the shared fields, or changes.
_FAMILIES: dict[str, Callable[[GgufModel, Config], Config]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen2vl": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": lambda *_: {"model_type": "qwen3"},
    "qwen3vlmoe": _qwen3_moe,
    "smollm3": _smollm3,
}
