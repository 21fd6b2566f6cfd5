import functools

import pytest
import torch
import transformers

from runners.pytorch.architecture import read_architecture
from runners.pytorch.fallback.choose import load_fallback
from tests.support.models import save_tiny_model
from tokenline.contract import RunnerConfig

WINDOW = {"sliding_window": 40}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}
CAUSAL = {
    "llama": ("llama", {}),
    "llama-dynamic-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}},
    ),
    "llama-longrope": ("llama", {"rope_parameters": LONGROPE}),
    "llama4-chunks": (
        "llama4_text",
        {"attention_chunk_size": 48, "intermediate_size_mlp": 64, **EXPERTS},
    ),
    "llama4-temperature": (
        "llama4_text",
        {"floor_scale": 64, "no_rope_layers": [1, 0], "intermediate_size_mlp": 64, **EXPERTS},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {"ffn_dim": 192, "init_std": 0.15}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", WINDOW),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, **WINDOW}),
    "glm4": ("glm4", {}),
    "gpt-oss": ("gpt_oss", {**WINDOW, **EXPERTS}),
    "bloom": ("bloom", {}),
    "mpt": ("mpt", {}),
    "mamba": ("mamba", {}),
    "jamba": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
    "roberta": ("roberta", {"is_decoder": True}),
}
SEQ2SEQ = {
    "t5": {"d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "bart": {
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 96,
        "init_std": 0.15,
    },
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by name. Like most real ones, it is in bfloat16."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name in CAUSAL:
            family, options = CAUSAL[name]
            return save_tiny_model(folder, family, dtype=torch.bfloat16, **options)
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            name, vocab_size=512, d_model=64, **SEQ2SEQ[name]
        )
        transformers.AutoModelForSeq2SeqLM.from_config(config).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def load():
    """Loads the fallback model, even where the compiled one would be chosen."""

    def load(folder, device="cpu", **settings):
        config = RunnerConfig(model=str(folder), device=device, **settings)
        return load_fallback(config, read_architecture(config))

    return load
