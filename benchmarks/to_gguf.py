"""Write a SmolLM2 checkpoint, or a plain LoRA adapter for one, as 16-bit GGUF for llama.cpp."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

HEADS_OF = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def write_model(model: Path, target: Path) -> None:
    config = _read(model / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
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
        # llama.cpp takes norm weights in float32 only.
        writer.add_tensor(name, (weight.half() if weight.ndim == 2 else weight.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())
