"""Adapters that peft saved give peft's logits on transformers' modules, alone and side by side."""

import pytest
import torch

from runners.pytorch.lora import LoraLayers
from tests.runners.pytorch.lora.kinds import FEW_KINDS, LLAMA_KINDS, NEW_TOKENS
from tests.support.adapters import read_adapter
from tests.support.lora import (
    BIASED,
    assert_kinds_equal,
    load_served,
    save_base,
    train,
    train_kinds,
)
from tests.support.models import load_reference, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GPT2_KINDS = {
    "Conv1D": {},
    "DoRA with biases": {"use_dora": True, "bias": "all"},
    "saved": {"target_modules": ["c_attn"], "modules_to_save": ["c_proj", "ln_f", "wpe"]},
    "embeddings": {"target_modules": ["wte", "wpe", "lm_head"]},
}
GEMMA_KINDS = {
    **FEW_KINDS,
    "embedding": LLAMA_KINDS["embedding"],
    "norms over heads": {"modules_to_save": ["q_norm", "k_norm"]},
}
OPT_KINDS = {"biases": {"bias": "all"}, "positions": {"modules_to_save": ["embed_positions"]}}
BLOOM_KINDS = {"DoRA with biases": {"use_dora": True, "bias": "all"}, "added": NEW_TOKENS}
T5_KINDS = {
    "all-linear": {},
    "DoRA": {"use_dora": True, "target_modules": ["q", "k", "lm_head"]},
    "saved": {"modules_to_save": ["lm_head", "final_layer_norm"]},
    "embeddings": {"target_modules": ["embed_tokens", "relative_attention_bias"]},
    "tokens": {"trainable_token_indices": [7, 9]},
    "added": {"vocab_size": 520},
}
# The rules are those of a graph, where test_graph.py tries every kind.
TIED_KINDS = {
    name: LLAMA_KINDS[name]
    for name in ["lora_bias", "both ends, kept tied", "saved embedding", "fewer tokens"]
} | {"added rows alone": {**NEW_TOKENS, "save_embedding_layers": False}}
TIED = {**BIASED, "tie_word_embeddings": True}
OFFLOADED = {
    "model.embed_tokens": "disk",
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.norm": "disk",
    "model.rotary_emb": "cpu",
    "lm_head": "disk",
}
GEMMA = {"final_logit_softcapping": 30.0}
# name: (the path that it must take, family, model config, runner settings, kinds)
SETUPS = {
    "tied": ("packed", "llama", TIED, {}, TIED_KINDS),
    "16-bit": ("packed", "llama", TIED, {"dtype": "auto"}, FEW_KINDS),
    "offloaded": ("unpacked", "llama", TIED, {"device_map": OFFLOADED}, FEW_KINDS),
    "gpt2": ("packed", "gpt2", {}, {}, GPT2_KINDS),
    "gpt2 16-bit": ("packed", "gpt2", {}, {"dtype": "auto"}, GPT2_KINDS),
    "gemma": ("packed", "gemma3_text", GEMMA, {}, GEMMA_KINDS),
    "opt": ("packed", "opt", {"ffn_dim": 64, "word_embed_proj_dim": 128}, {}, OPT_KINDS),
    "bloom": ("unpacked", "bloom", {}, {}, BLOOM_KINDS),
    "t5": ("unpacked", "t5", {}, {}, T5_KINDS),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_each_kind_gives_pefts_logits_alone_and_beside_the_others(setup, tmp_path):
    path, family, config, settings, kinds = SETUPS[setup]
    base = save_base(tmp_path / "base", family, **config)
    model = load_served(base, **settings)
    assert model.description.startswith(path)
    assert_kinds_equal([model], train_kinds(base, kinds, tmp_path))


def test_a_16_bit_model_stays_near_peft(base, tmp_path):
    kind = {"use_dora": True, "bias": "all", "modules_to_save": ["norm", "lm_head"]}
    reference = train(base, tmp_path, 0, trainable_token_indices=[7], **kind)
    network = load_reference(base).half()
    layers, adapter = LoraLayers(network), read_adapter(tmp_path)
    layers.load(adapter)
    ids = torch.tensor([[5, 7, 9]])
    with torch.no_grad(), layers.applied([(adapter.digest, 3)], [(adapter.digest, 3)]):
        torch.testing.assert_close(
            network(ids).logits.float(), reference(ids).logits, atol=0.1, rtol=0
        )


def test_only_modules_that_a_steps_adapters_change_are_wrapped(base, tmp_path):
    network = load_reference(base)
    layers = LoraLayers(network)
    adapter = read_adapter(save_adapter(base, tmp_path, target_modules=["q_proj"]))
    layers.load(adapter)

    def wrapped():
        return {name for name, module in network.named_modules() if "forward" in vars(module)}

    with layers.applied([(None, 1)], [(None, 1)]):
        assert not wrapped()
    with pytest.raises(ZeroDivisionError), layers.applied([(adapter.digest, 1)], []):
        assert wrapped() == adapter.loras.keys()
        raise ZeroDivisionError
    assert not wrapped()
