"""Adapters that peft saved give peft's logits on the general models, alone and side by side."""

import pytest
import torch

from runners.pytorch.lora import LoraLayers
from tests.support.adapters import read_adapter
from tests.support.lora import (
    BIASED,
    ENDS,
    QV,
    Case,
    assert_equal_together,
    load_served,
    save_base,
    train,
)
from tests.support.models import load_reference, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NEW_TOKENS = {"vocab_size": 515, "trainable_token_indices": [514, 7, 512, 513]}
LLAMA_KINDS = {
    "all-linear": {},
    "rank 1": {"r": 1, "lora_alpha": 3, "target_modules": QV},
    "rank over the width": {"r": 160, "target_modules": QV},
    "pattern": {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["up_proj"]},
    "one layer": {"target_modules": QV, "layers_to_transform": 0},
    "named layers": {"target_modules": QV, "layers_to_transform": [1], "layers_pattern": "layers"},
    "rank and alpha patterns": {
        "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 12},
        "alpha_pattern": {"v_proj": 5, "^model.layers.0.mlp.up_proj": 40},
    },
    "rsLoRA": {"use_rslora": True, "rank_pattern": {"k_proj": 2}},
    "DoRA": {"use_dora": True, "lora_dropout": 0.5},
    "DoRA with biases": {"use_dora": True, "bias": "all"},
    "DoRA on the ends": {"use_dora": True, "target_modules": ENDS},
    "all biases": {"bias": "all", "target_modules": QV},
    "biases of targets": {"bias": "lora_only", "target_modules": QV},
    "lora_bias": {"lora_bias": True, "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
    "both ends": {"target_modules": ENDS},
    "both ends, kept tied": {"target_modules": ENDS, "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved ends, kept tied": {"modules_to_save": ENDS, "ensure_weight_tying": True},
    "saved norms and MLPs": {"modules_to_save": ["norm", "input_layernorm", "mlp"]},
    "trainable tokens": {"trainable_token_indices": [9, 7, 300]},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [8, 9]}},
    "added tokens": {"vocab_size": 520},
    "added and saved": {"vocab_size": 517, "modules_to_save": ENDS},
    "added under LoRA": {"vocab_size": 514, "target_modules": [*ENDS, *QV]},
    "added and trainable": NEW_TOKENS,
    "fewer tokens": {"vocab_size": 500, "modules_to_save": ENDS},
    "gaussian": {"init_lora_weights": "gaussian", "target_modules": QV},
    "orthogonal": {"init_lora_weights": "orthogonal", "target_modules": QV},
    "MiCA": {"init_lora_weights": "mica", "target_modules": QV},
    "NoRA": {"init_lora_weights": "nora", "target_modules": QV},
    "VeLoRA": {"velora_config": {"num_groups": 4}, "target_modules": QV},
    "MonteCLoRA": {"monteclora_config": {}, "target_modules": QV},
}
TIED_KINDS = {
    **LLAMA_KINDS,
    "added rows alone": {**NEW_TOKENS, "save_embedding_layers": False},
}
FEW_KINDS = {
    name: LLAMA_KINDS[name]
    for name in ["DoRA with biases", "DoRA on the ends", "saved norms and MLPs", "trainable tokens"]
} | {"added and saved": LLAMA_KINDS["added and saved"]}
UNTIED_KINDS = {
    name: kind
    for name, kind in LLAMA_KINDS.items()
    if any(word in name for word in ["end", "embedding", "head", "token", "added"])
}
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
    "untied": ("packed", "llama", BIASED, {}, UNTIED_KINDS),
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
    model, plain = load_served(base, **settings), load_reference(base)
    assert model.description.startswith(path)
    cases = [Case.of("the base", None, plain)]
    for seed, (name, kind) in enumerate(kinds.items()):
        reference = train(base, tmp_path / name, seed, **kind)
        adapter = read_adapter(tmp_path / name)
        assert model.load_adapter(adapter).vocab_size == reference.config.vocab_size, name
        cases.append(Case.of(name, adapter.digest, reference, seed))
        unchanged = Case.of(name, None, plain, seed).logits
        assert (cases[-1].logits[:, :500] - unchanged[:, :500]).abs().max() > 0.01, name
        assert_equal_together(model, cases[-1:])
    assert_equal_together(model, cases)
    assert_equal_together(model, cases + cases[::-1])  # an adapter's rows are now apart
    assert_equal_together(model, cases[:1])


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


def test_saved_embeddings_that_equal_the_base_models_take_no_room(base, tmp_path):
    adapter = read_adapter(save_adapter(base, tmp_path, target_modules=["lm_head"]))
    assert adapter.parameters
    assert LoraLayers(load_reference(base)).load(adapter).size_bytes == 4 * 8 * (128 + 512)
