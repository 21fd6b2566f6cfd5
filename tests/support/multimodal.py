"""Tiny random checkpoints of families that have a vision tower, and adapters in each spelling."""

import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import TINY_SIZES

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": MROPE | {"partial_rotary_factor": 1.0, "mrope_interleaved": True},
}
EXPERTS = {"num_local_experts": 2, "intermediate_size_mlp": 64}
# By family: what its text config adds to the usual sizes, and its vision config.
FAMILIES = {
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, VIT | {"head_dim": 16}),
    "gemma3": ({}, VIT | {"image_size": 28, "patch_size": 14}),
    "llama4": (EXPERTS, VIT | {"image_size": 28, "patch_size": 14}),
    "smolvlm": ({"model_type": "llama"}, VIT),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN_VIT | {"out_hidden_size": 128}),
    "qwen3_vl": (
        {"rope_parameters": MROPE},
        QWEN_VIT | {"out_hidden_size": 128, "deepstack_visual_indexes": []},
    ),
    "qwen3_5": (DELTA_NET, QWEN_VIT | {"out_hidden_size": 128}),
}


def save_multimodal(folder, family, tokenizer=None):
    text, vision = FAMILIES[family]
    text = TINY_SIZES | text
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def load_whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").eval()


def train_whole(base, folder, **config):
    """Save an adapter under the multimodal class, as TRL does, and return peft's model."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config}
    model = peft.get_peft_model(load_whole(base), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def respell(source, folder, prefixes):
    """A copy of an adapter with other prefixes. A tensor that has none of them is left out."""
    tensors = {}
    for key, tensor in load_file(source / "adapter_model.safetensors").items():
        name = key.removeprefix("base_model.model.")
        if old := next((old for old in prefixes if name.startswith(old)), None):
            tensors[f"base_model.model.{prefixes[old]}{name.removeprefix(old)}"] = tensor
    config = json.loads((source / "adapter_config.json").read_text())
    config["target_modules"] = sorted({key.split(".")[-3] for key in tensors if ".lora_" in key})
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
