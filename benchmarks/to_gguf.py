"""Write SmolLM2, a plain LoRA adapter for it, or a BERT embedder as 16-bit GGUF for llama.cpp."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

HEADS_OF = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
# llama.cpp takes these in float32 only, as it does norms and biases.
FLOAT32_TABLES = ("position_embd.weight", "token_types.weight")


def write_model(model: Path, target: Path) -> None:
    config = _read(model / "config.json")
    write = {"llama": _write_llama, "bert": _write_bert}[config["model_type"]]
    write(model, config, target)


def _write_llama(model: Path, config: Mapping[str, Any], target: Path) -> None:
    writer = _model_writer(config, target)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    _add_tokenizer(writer, _read(model / "tokenizer.json"))

    tensors = {}
    for key, weight in load_file(model / "model.safetensors").items():
        module = key.removesuffix(".weight")
        tensors[f"{_gguf_name(module, config)}.weight"] = _interleave_rope_rows(
            module, weight, config
        )
    _finish(writer, tensors)


def _write_bert(model: Path, config: Mapping[str, Any], target: Path) -> None:
    """With mean pooling."""
    writer = _model_writer(config, target)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    _add_word_pieces(writer, _read(model / "tokenizer.json"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors = {}
    for key, weight in load_file(model / "model.safetensors").items():
        module, _, kind = key.rpartition(".")
        if module != "pooler.dense" and kind != "position_ids":
            tensors[f"{names[module]}.{kind}"] = weight
    _finish(writer, tensors)


def write_adapter(model: Path, adapter: Path, target: Path) -> None:
    config = _read(model / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _read(adapter / "adapter_config.json")["lora_alpha"])

    saved = load_file(adapter / "adapter_model.safetensors")
    tensors = {}
    for stem in (key.removesuffix(".lora_A.weight") for key in saved if ".lora_A." in key):
        module = stem.removeprefix("base_model.model.")
        name = f"{_gguf_name(module, config)}.weight"
        tensors[f"{name}.lora_a"] = saved[f"{stem}.lora_A.weight"]
        tensors[f"{name}.lora_b"] = _interleave_rope_rows(
            module, saved[f"{stem}.lora_B.weight"], config
        )
    _finish(writer, tensors)


def _model_writer(config: Mapping[str, Any], target: Path) -> gguf.GGUFWriter:
    """A writer that has the sizes which every architecture needs."""
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    return writer


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Mapping[str, Any]) -> None:
    spellings = {token_id: text for text, token_id in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(spellings)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([spellings[token_id] for token_id in range(len(spellings))])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in merges])


def _add_word_pieces(writer: gguf.GGUFWriter, tokenizer: Mapping[str, Any]) -> None:
    """BERT marks the pieces that continue a word, and llama.cpp those that begin one."""
    ids = tokenizer["model"]["vocab"]
    pieces = [
        text[2:] if text.startswith("##") else f"▁{text}" for text in sorted(ids, key=ids.get)
    ]
    kinds = [gguf.TokenType.NORMAL] * len(pieces)
    for added in tokenizer["added_tokens"]:
        pieces[added["id"]], kinds[added["id"]] = added["content"], gguf.TokenType.CONTROL
    writer.add_tokenizer_model("bert")
    writer.add_token_list(pieces)
    writer.add_token_types(kinds)


def _interleave_rope_rows(
    module: str, weight: torch.Tensor, config: Mapping[str, Any]
) -> torch.Tensor:
    """Put the rows of a query or key weight in llama.cpp's order.

    RoPE pairs row i with row i + head_dim / 2 in transformers, and with row i + 1 in llama.cpp.
    """
    heads_key = HEADS_OF.get(module.rpartition(".")[2])
    if heads_key is None:
        return weight
    # Each is [heads, head_dim / 2, columns].
    first, second = weight.unflatten(0, (config[heads_key], -1)).chunk(2, dim=1)
    return torch.stack([first, second], dim=2).flatten(0, 2)


def _gguf_name(module: str, config: Mapping[str, Any]) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return str(names[module])


def _finish(writer: gguf.GGUFWriter, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, weight in tensors.items():
        is_half = weight.ndim == 2 and name not in FLOAT32_TABLES
        writer.add_tensor(name, (weight.half() if is_half else weight.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())
