"""Writes tiny models as GGUF files, with the names and changes of llama.cpp's converter."""

import json
import re

import gguf
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.families import family_config, unsettle
from tests.support.runners import byte_tokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# From the fields of a config to the keys under the architecture's name.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "no_rope_layers": "attention.rope_pattern",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "rope_theta": "rope.freq_base",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
# What the converter does before it looks a name up.
_RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}


def random_model(family, **overrides):
    torch.manual_seed(0)
    config = family_config(family, **overrides)
    return unsettle(transformers.AutoModelForCausalLM.from_config(config)).eval()


@torch.no_grad()
def round_weights(model, kind):
    """Give `model` the values that `write_model` will store in this type."""
    kind = gguf.GGMLQuantizationType[kind]
    for name, weight in model.named_parameters():
        if _is_quantized(name, weight.shape):
            # Rounding again can move a value, so go on until it stays.
            for _ in range(4):
                rounded = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
                weight.copy_(torch.from_numpy(rounded))
    return model


def write_model(path, model, kind="F32", *, metadata=None, change=None, **options):
    """`change` edits the tensors by their GGUF names. A `None` in `metadata` removes a key."""
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    own, tensors = _metadata(model)
    tensors |= _tensors(model, architecture)
    if change:
        change(tensors)
    fields = {f"{architecture}.{key}": value for key, value in own.items()}
    fields |= tokenizer_fields(byte_tokenizer(), "gpt-2") | {"tokenizer.chat_template": TEMPLATE}
    return write_gguf(path, architecture, fields | (metadata or {}), tensors, kind, **options)


def write_gguf(path, architecture, metadata, tensors, kind="F32", **options):
    """A tensor is a torch one, or a type with its blocks."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            own = gguf.GGMLQuantizationType[kind if _is_quantized(name, tensor.shape) else "F32"]
            tensor = own, gguf.quantize(tensor.contiguous().numpy(), own)
        writer.add_tensor(name, tensor[1], raw_dtype=tensor[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_fields(tokenizer, pre):
    """For a byte-level tokenizer."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if i in special else 1 for i in range(len(tokens))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
    }


def _is_quantized(name, shape):
    is_router = name.endswith(("gate_inp.weight", "mlp.gate.weight", "gate_inp_shexp.weight"))
    is_router = is_router or name.endswith("shared_expert_gate.weight")
    return len(shape) > 1 and shape[-1] % 32 == 0 and not is_router and "bias" not in name


def _metadata(model):
    """The keys, and the tensors that stand for a rope."""
    config, tensors = model.config, {}
    fields = config.to_dict()
    rope = fields["rope_parameters"].get("full_attention", fields["rope_parameters"])
    own = {key: value for name, key in _KEYS.items() if (value := (fields | rope).get(name))}
    turned = own["rope.dimension_count"] = int(
        fields["head_dim"] * rope.get("partial_rotary_factor", 1)
    )
    if rope["rope_type"] in ("yarn", "longrope"):
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    match rope["rope_type"]:
        case "yarn" | "linear":
            own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        case "longrope":
            for length in ("short", "long"):
                tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])
        case "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, turned, 2) / turned)
            tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        case "proportional":
            frequencies, _ = ROPE_INIT_FUNCTIONS["proportional"](
                config, layer_type="full_attention"
            )
            tensors["rope_freqs.weight"] = torch.where(frequencies > 0, 1.0, 1e30)
    if config.model_type == "gemma4_text":
        layers = [config.per_layer_config[kind] for kind in config.layer_types]
        own |= {
            "attention.key_length": layers[-1].head_dim,
            "attention.key_length_swa": layers[0].head_dim,
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.sliding_window_pattern": ["sliding" in x for x in config.layer_types],
            "feed_forward_length": [x.mlp.up_proj.out_features for x in model.model.layers],
        }
    if "linear_value_head_dim" in fields:
        own["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    if config.model_type == "gpt_oss":
        own["expert_feed_forward_length"] = config.intermediate_size
    if config.model_type == "lfm2":
        own["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    return own, tensors


def _tensors(model, architecture):
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    tensors = {}
    for own_name, tensor in model.state_dict().items():
        if own_name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        for name, part in _converted(own_name, tensor, architecture, model.config).items():
            for pattern, new in _RENAMED.items():
                name = re.sub(pattern, new, name)
            tensors[names.get_name(name, (".weight", ".bias", ".scale"))] = part
    return tensors


def _converted(name, tensor, architecture, config):
    if architecture == "gpt-oss" and ".experts." in name:
        tensor = tensor.mT if tensor.ndim == 3 else tensor
        halves = tensor[:, ::2], tensor[:, 1::2]
    elif ".experts." in name:
        halves = tensor.chunk(2, 1)
    if ".experts.gate_up" in name and architecture != "gemma4":
        return dict(zip((name.replace("gate_up", x) for x in ("gate", "up")), halves, strict=True))
    is_paired = architecture in ("llama", "granite", "mistral3", "smollm3")
    if is_paired and re.search(r"\.[qk]_proj\.", name):
        tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if ".linear_attn." in name and ".norm." not in name:
        tensor = _tiled_heads(name, -tensor.exp() if "A_log" in name else tensor, config)
    elif architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        tensor = tensor if ".linear_attn." in name else tensor + 1
    return {name: tensor.squeeze() if tensor.ndim > 1 else tensor}


def _tiled_heads(name, tensor, config):
    heads = (
        config.linear_num_key_heads,
        config.linear_num_value_heads // config.linear_num_key_heads,
    )

    def tiled(rows):
        return rows.unflatten(0, (*heads, -1)).transpose(0, 1).flatten(0, 2)

    if "out_proj" in name:
        return tiled(tensor.T).T
    kept = 2 * heads[0] * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    return torch.cat([tensor[:kept], tiled(tensor[kept:])])
