"""Builds the index of a GGUF's tensors, under transformers' names.

llama.cpp's converter fuses, reorders or shifts some tensors, and the index says how to undo that.
`runners/pytorch/checkpoints/gguf.py` reads it, and explains its fields.
"""

import re
from collections.abc import Iterator
from typing import Any

from tokenline.errors import shown
from tokenline.gguf.config import Config
from tokenline.gguf.header import GgufError, StoredTensor
from tokenline.gguf.model import GgufModel

_IN_CONFIG = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A key names a module, or a single tensor.
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{
        f"ffn_{stack}_exps.{leaf}": f"mlp.experts.{stack}_proj{ending}"
        for stack in ("gate", "up", "gate_up", "down")
        for leaf, ending in (("weight", ""), ("bias", "_bias"))
    },
}
_GEMMA3 = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA3 | {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{x}_exps.weight": f"experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
# What an architecture adds to `_LAYER`, or names otherwise.
_LAYER_BY_ARCHITECTURE = {
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gpt-oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    "lfm2": {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
    },
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
}
# In these, the two rows that RoPE rotates together are stored side by side.
_INTERLEAVED_ROPE = {"granite", "llama", "mistral3", "smollm3"}


def index_tensors(model: GgufModel, config: Config) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "file": stored.path.name,
            "start": stored.start,
            "type": stored.kind.name,
            "shape": _shape(name, stored.shape),
            **_converter_changes(name, model.architecture, config),
        }
        for name, stored in _renamed(model, config)
    }


def _renamed(model: GgufModel, config: Config) -> Iterator[tuple[str, StoredTensor]]:
    in_layer = _LAYER | _LAYER_BY_ARCHITECTURE.get(model.architecture, {})
    for name, stored in model.tensors.items():
        if not (match := _IN_LAYER.fullmatch(name)):
            if name not in _IN_CONFIG:
                yield _translate(name, _OUTSIDE_LAYERS), stored
        elif (index := int(match[1])) < model.num_layers:
            for part, rows in _unfused(match[2], stored, index, config).items():
                yield f"model.layers.{index}.{_translate(part, in_layer)}", rows
        elif index >= model.require("{}.block_count", int):
            raise GgufError(f"it has {shown(name)}, and only {model.num_layers} layers")


def _translate(name: str, names: dict[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    if name in names:
        return names[name]
    if module not in names or leaf not in ("weight", "bias"):
        raise GgufError(f"it has a tensor, {shown(name)}, that its family does not have")
    return f"{names[module]}.{leaf}"


def _unfused(
    name: str, stored: StoredTensor, layer: int, config: Config
) -> dict[str, StoredTensor]:
    """Split a tensor in which the converter stacked several projections. Others stay whole."""
    module, _, leaf = name.partition(".")
    start = stored.start
    parts = {}
    for part, rows in _fused_rows(module, stored.shape[0], layer, config).items():
        if rows < 1:
            raise GgufError(f"its {module} has the shape {stored.shape}")
        piece = stored._replace(start=start, shape=(rows, *stored.shape[1:]))
        parts[f"{part}.{leaf}"] = piece
        start += piece.size_bytes
    return parts or {name: stored}


def _fused_rows(module: str, rows: int, layer: int, config: Config) -> dict[str, int]:
    """Return the rows of each module that is fused into this one, or nothing if none is."""
    layer_type = config["layer_types"][layer] if "layer_types" in config else "full_attention"
    if layer_type == "linear_attention":
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return {
            "attn_qkv_gate": {"attn_qkv": rows - gates, "attn_gate": gates},
            "ssm_beta_alpha": {"ssm_beta": rows // 2, "ssm_alpha": rows // 2},
        }.get(module, {})
    if module != "attn_qkv" or config["model_type"] == "phi3":
        return {}
    keys = config["num_key_value_heads"] * config["head_dim"]
    if "global_head_dim" in config and layer_type == "full_attention":
        keys = config["num_global_key_value_heads"] * config["global_head_dim"]
    return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}


def _shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Restore the dimensions of size 1 that the file leaves out."""
    if name.endswith((".conv1d.weight", ".conv.conv.weight")):
        return shape[0], 1, shape[-1]
    return (1, shape[-1]) if name.endswith(".shared_expert_gate.weight") else shape


def _converter_changes(name: str, architecture: str, config: Config) -> dict[str, Any]:
    """Return the fields of the index that say what the converter did to a tensor."""
    module = name.removesuffix(".weight").removesuffix(".bias")
    if architecture in _INTERLEAVED_ROPE and module.endswith((".q_proj", ".k_proj")):
        return {"rows": (0, config["head_dim"] // 2, 2, 1)}
    if ".linear_attn." in name:
        return _delta_net_changes(module.rpartition(".")[2], config)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and module.endswith("norm"):
        return {"values": "plus_one"}
    return {}


def _delta_net_changes(module: str, config: Config) -> dict[str, Any]:
    """Describe the order of a gated delta layer's value heads.

    The file has the first value head of each key head, then the second of each, and so on.
    """
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    group = config["linear_num_value_heads"] // key_heads
    changes: dict[str, Any] = {"values": "negative_exp"} if module == "A_log" else {}
    if group == 1 or module == "norm":
        return changes
    if module in ("in_proj_qkv", "conv1d"):
        return {"rows": (2 * key_heads * config["linear_key_head_dim"], group, key_heads, size)}
    if module == "in_proj_z":
        return {"rows": (0, group, key_heads, size)}
    if module == "out_proj":
        return {"columns": (0, group, key_heads, size)}
    return changes | {"rows": (0, group, key_heads, 1)}
