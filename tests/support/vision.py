"""Tiny random models that read images, and transformers' own logprobs for them."""

import dataclasses
import hashlib
import json

import numpy as np
import PIL.Image
import torch
import transformers

from tests.support.families import unsettle
from tests.support.models import TINY_SIZES
from tests.support.multimodal import DELTA_NET, MROPE, QWEN_VIT, VIT
from tests.support.runners import byte_tokenizer, job
from tokenline.contract import Image

QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
IDEFICS_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "end_of_utterance_token": "<end_of_utterance>",
}
# The window is shorter than an image, and an image is longer than a page.
WINDOWS = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 8192},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
QWEN_TOWER = QWEN_VIT | {"patch_size": 4, "out_hidden_size": 128}
CLIP = VIT | {"model_type": "clip_vision_model", "num_hidden_layers": 2}
CLIP |= {"image_size": 24, "patch_size": 4}
CLIP_PIXELS = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
LLAVA_PROCESSOR = {
    "patch_size": 4,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}
PINPOINTS = {"image_grid_pinpoints": [[24, 48], [48, 24]]}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclasses.dataclass
class Family:
    """What a model's files add to the usual sizes."""

    tokens: dict
    text: dict
    vision: dict
    image_processor: dict
    processor: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)


def qwen(text, vision):
    return Family(QWEN_TOKENS, {"rope_parameters": MROPE} | text, vision, QWEN_PIXELS)


INTERLEAVED = MROPE | {"mrope_interleaved": True}
DEEPSTACK = QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": [0, 1]}
FAMILIES = {
    "qwen2_vl": qwen({}, QWEN_VIT | {"patch_size": 4, "embed_dim": 32, "hidden_size": 128}),
    "qwen2_5_vl": qwen({}, QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": []}),
    "qwen3_vl": qwen({"num_hidden_layers": 3, "rope_parameters": INTERLEAVED}, DEEPSTACK),
    "qwen3_vl_moe": qwen(QWEN_EXPERTS, DEEPSTACK),
    "qwen3_5": qwen(DELTA_NET, QWEN_TOWER),
    "qwen3_5_moe": qwen(
        DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_TOWER
    ),
    "gemma3": Family(
        GEMMA_TOKENS,
        WINDOWS,
        VIT | {"image_size": 28, "patch_size": 4, "vision_use_head": False},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 28, "width": 28}},
        {"image_seq_length": 49},
        {"mm_tokens_per_image": 49},
    ),
    "gemma4": Family(
        GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        WINDOWS
        | {
            "use_bidirectional_attention": "vision",
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": TINY_SIZES["vocab_size"],
        },
        VIT | {"patch_size": 4, "num_key_value_heads": 2, "head_dim": 16},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
    ),
    "idefics3": Family(
        IDEFICS_TOKENS,
        {"model_type": "llama"},
        VIT | {"image_size": 16, "patch_size": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"image_seq_len": 4},
    ),
    "llava": Family(
        {"image_token": "<image>"},
        {"model_type": "llama"},
        CLIP,
        {"image_processor_type": "CLIPImageProcessor", **CLIP_PIXELS},
        LLAVA_PROCESSOR,
    ),
    "llava_next": Family(
        {"image_token": "<image>"},
        {"model_type": "llama"},
        CLIP,
        {"image_processor_type": "LlavaNextImageProcessor", **CLIP_PIXELS, **PINPOINTS},
        LLAVA_PROCESSOR,
        PINPOINTS,
    ),
}


def save_vision_model(folder, name, **text):
    family, tokenizer = FAMILIES[name], byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(family.tokens.values())})
    tokenizer.save_pretrained(folder)
    fields = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config": fields | {"extra_special_tokens": family.tokens},
        "preprocessor_config": family.image_processor,
        "processor_config": family.processor,
    }
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    config = transformers.AutoConfig.for_model(
        name,
        text_config=TINY_SIZES | family.text | text,
        vision_config=family.vision | {"initializer_range": 0.15},
        **family.config,
    )
    for role, token in family.tokens.items():
        setattr(config, f"{role}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = unsettle(transformers.AutoModelForImageTextToText.from_config(config))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def noise(seed, width=72, height=48):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return as_image(PIL.Image.fromarray(pixels))


def as_image(pixels):
    return Image(hashlib.sha256(pixels.tobytes()).hexdigest(), lambda: pixels)


class Prompts:
    """Makes the same prompt for a runner and for transformers. Each `{}` stands for an image."""

    def __init__(self, folder):
        from runners.pytorch.vision.processor import load_processor

        self.processor = load_processor(folder, transformers.AutoConfig.from_pretrained(folder))
        self.placeholder = self.processor.image_token
        if self.placeholder == QWEN_TOKENS["image_token"]:  # as its chat template writes it
            self.placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    def inputs(self, text, images):
        return self.processor(
            text=text.replace("{}", self.placeholder),
            images=[[image.decode() for image in images]] if images else None,
            add_special_tokens=False,
            return_tensors="pt",
        )

    async def job(self, runner, text, images, max_tokens=8, *, cache_salt="", **options):
        prepared = [await runner.prepare_image(image, cache_salt) for image in images]
        markups = [self.placeholder.replace(each.placeholder, each.markup) for each in prepared]
        ids = self.processor.tokenizer.encode(text.format(*markups), add_special_tokens=False)
        assert ids == self.inputs(text, images)["input_ids"][0].tolist()
        # A random model would write image tokens too, which transformers cannot read back.
        banned = dict.fromkeys(self.processor.tokenizer.added_tokens_decoder, -100.0)
        plain = job(ids, max_tokens, **{"logprobs": 0, "logit_bias": banned} | options)
        return dataclasses.replace(plain, images=prepared, cache_salt=cache_salt)

    @torch.no_grad()
    def scores(self, reference, text, images, output_ids):
        """The logprob of every token of the prompt but the first, and then of the output."""
        inputs = dict(self.inputs(text, images))
        output = torch.tensor([output_ids])
        ids = inputs["input_ids"] = torch.cat([inputs["input_ids"], output], 1)
        inputs["attention_mask"] = torch.ones_like(ids)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(output)], 1)
        logprobs = reference(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
        return logprobs.gather(1, ids[0, 1:, None])[:, 0]
