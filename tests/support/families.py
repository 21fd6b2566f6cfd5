"""A tiny random model of each family, saved by transformers itself.

Sizes are odd, windows are short enough to pass, and nothing is left at a neutral value.
"""

import copy
from pathlib import Path

import torch
import transformers

import runners  # noqa: F401 (its import keeps a reference's cosines exact, too)

SIZES = {
    "vocab_size": 515,
    "hidden_size": 84,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 37}
LOCAL_GLOBAL = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
BIASES = {"attention_bias": True, "mlp_bias": True}
# transformers multiplies by experts only in sizes that are multiples of 4.
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 19,
}
GEMMA4 = {
    **LOCAL_GLOBAL,
    "global_head_dim": 40,
    "vocab_size_per_layer_input": 515,
    "final_logit_softcapping": 6.0,
}
LONGROPE_SWITCH = 96
# By name: the model type, and what its config adds to `SIZES`.
CONFIGS = {
    "llama": (
        "llama",
        BIASES
        | {
            "rope_parameters": SCALED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "mistral": ("mistral", WINDOW),
    "ministral": ("ministral", LOCAL_GLOBAL),
    "ministral3": (
        "ministral3",
        {"rope_parameters": SCALED | {"rope_type": "yarn", "llama_4_scaling_beta": 0.3}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "intermediate_size": 28}),
    "qwen2": ("qwen2", {**LOCAL_GLOBAL, "use_sliding_window": True, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 35},
    ),
    "gemma3": ("gemma3_text", {**LOCAL_GLOBAL, "query_pre_attn_scalar": 27}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": LOCAL_GLOBAL["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 11,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 28,
        },
    ),
    "phi3": ("phi3", WINDOW),
    "phi4": (
        "phi3",
        {
            "hidden_size": 120,
            "original_max_position_embeddings": LONGROPE_SWITCH,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.7,
                "short_factor": [1 + i / 10 for i in range(7)],
                "long_factor": [2.0 + i for i in range(7)],
            },
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.7,
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 9},
    ),
    # Its experts are square, as the real ones are, so only their values show a wrong transpose.
    "gpt_oss": (
        "gpt_oss",
        {
            **WINDOW,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "intermediate_size": 84,
            "rope_parameters": SCALED | {"rope_type": "yarn", "truncate": False},
        },
    ),
}
FAMILIES = list(CONFIGS)


def family_config(name, **overrides):
    model_type, options = CONFIGS[name]
    return transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(SIZES | options | overrides)
    )


def save_family(folder, name, *, tokenizer=None, dtype=torch.bfloat16, **overrides):
    """`overrides` go to the config. Given a tokenizer, the model can be served."""
    if tokenizer is not None:
        overrides = {
            "vocab_size": len(tokenizer),
            "eos_token_id": tokenizer.eos_token_id,
            **overrides,
        }
        if name.startswith("gemma4"):
            overrides.setdefault("vocab_size_per_layer_input", len(tokenizer))
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(family_config(name, **overrides))
    unsettle(model).to(dtype).save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def unsettle(model):
    """Move what a fresh model has at 0 or 1: norms, biases, scalars and some routers."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # slow enough that a state outlasts many tokens
            tensor.uniform_(-5, 0)
        elif tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):
            tensor.add_(torch.randn_like(tensor) * 0.2)
    return model
