"""The text part of an image-and-text checkpoint gives the logprobs of the whole model."""

import inspect

import pytest
import torch
import transformers

from tests.support.families import family_config, unsettle

from .kit import PATHS, assert_matches, load_on

VIT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = VIT | {"image_size": 28, "patch_size": 14}
QWEN_VIT = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
DEEPSTACK = QWEN_VIT | {"deepstack_visual_indexes": []}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 2, 2]}}
VL = {**MROPE, "head_dim": 14}
# By model type: the family of its text, what that config adds, and the vision config.
MODELS = {
    "gemma3": ("gemma3", {}, SIGLIP),
    "gemma4": ("gemma4", {}, None),
    "gemma4_unified": ("gemma4", {}, None),
    "idefics3": ("phi3", {}, VIT),
    "smolvlm": ("smollm3", {}, VIT),
    "lfm2_vl": ("lfm2", {}, VIT),
    "llava": ("granite", {}, SIGLIP),
    "llava_next": ("granite", {}, SIGLIP),
    "mistral3": ("ministral3", {}, VIT | {"head_dim": 4}),
    "qwen2_vl": ("qwen2", VL, QWEN_VIT | {"embed_dim": 8}),
    "qwen2_5_vl": ("qwen2", VL, QWEN_VIT | {"out_hidden_size": 84}),
    "qwen3_vl": ("qwen3", VL, DEEPSTACK | {"out_hidden_size": 84}),
    "qwen3_vl_moe": ("qwen3_moe", VL, DEEPSTACK | {"out_hidden_size": 84}),
    "qwen3_5": ("qwen3_5", {}, QWEN_VIT | {"out_hidden_size": 84}),
    "qwen3_5_moe": ("qwen3_5_moe", {}, QWEN_VIT | {"out_hidden_size": 84}),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_text_gives_the_logprobs_of_the_whole_model(tmp_path, model_type):
    name, options, vision = MODELS[model_type]
    text = family_config(name, **options).to_dict()
    if model_type.startswith(("qwen", "gemma")):
        text["model_type"] = f"{model_type}_text"
    if model_type == "gemma4_unified":
        del text["hidden_size_per_layer_input"]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision and dict(vision)
    )
    torch.manual_seed(0)
    whole = unsettle(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    if model_type == "llava_next" and "logits_scaling" not in inspect.getsource(whole.forward):
        pytest.skip("this version of transformers leaves out Granite's scale of the logits")
    whole.requires_grad_(False).save_pretrained(tmp_path)
    for path in PATHS:
        assert_matches(load_on(path, tmp_path), whole)
