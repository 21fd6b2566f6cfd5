"""Adapters that peft saved give peft's logits on both back ends, alone and side by side."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runners.pytorch.lora.kinds import FEW_KINDS, LLAMA_KINDS, TIED_KINDS, UNTIED_KINDS
from tests.support.adapters import read_adapter
from tests.support.families import save_family
from tests.support.lora import (
    BIASED,
    QV,
    Case,
    assert_equal_together,
    assert_kinds_equal,
    load_on_graph,
    save_base,
    train,
    train_kinds,
)
from tests.support.multimodal import respell, save_multimodal, train_whole

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATHS = ["compiled", "reference"]
NORMS = ["norm", "q_norm", "input_layernorm", "post_feedforward_layernorm", "embedding_norm"]
COMMON = {
    "all-linear": {},
    "DoRA": {"use_dora": True},
    "norms and tokens": {"modules_to_save": NORMS, "trainable_token_indices": [9, 7]},
}
ENDS = {name: LLAMA_KINDS[name] for name in ["DoRA on the ends", "added and saved"]}
TABLES = ["embed_tokens", "embed_tokens_per_layer"]
FAMILY_KINDS = {
    "qwen3_5": COMMON | {"recurrent": {"target_modules": r".*\.in_proj_\w+"}},
    "gemma3": COMMON | ENDS,
    "gemma4": COMMON
    | {
        "tables": {"target_modules": TABLES},
        "saved tables": {"target_modules": QV, "modules_to_save": TABLES},
    },
    "phi3": COMMON,
    "lfm2": COMMON,
    "granite": ENDS,
}


@pytest.mark.parametrize(("is_tied", "kinds"), [(True, TIED_KINDS), (False, UNTIED_KINDS)])
def test_every_kind_on_llama(tmp_path, is_tied, kinds):
    base = save_base(tmp_path / "base", "llama", tie_word_embeddings=is_tied, **BIASED)
    models = [load_on_graph(base, path) for path in PATHS]
    assert_kinds_equal(models, train_kinds(base, kinds, tmp_path))


@pytest.mark.parametrize("family", FAMILY_KINDS)
def test_other_families(tmp_path, family):
    base = save_family(tmp_path / "base", family)
    models = [load_on_graph(base, path) for path in PATHS]
    assert_kinds_equal(models, train_kinds(base, FAMILY_KINDS[family], tmp_path))


def test_int8_stays_near_peft(tmp_path):
    base = save_base(tmp_path / "base", "llama", tie_word_embeddings=True, **BIASED)
    model = load_on_graph(base, "compiled", quantization="int8")
    assert_kinds_equal([model], train_kinds(base, FEW_KINDS, tmp_path), tolerance=0.5)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_each_spelling_of_a_multimodal_adapter_fits(tmp_path, family):
    base = save_multimodal(tmp_path / "base", family)
    reference = train_whole(
        base, tmp_path / "whole", modules_to_save=["input_layernorm", "lm_head"]
    )
    reference.config.vocab_size = reference.config.text_config.vocab_size
    text = {"model.language_model.": "model.", "lm_head.": "lm_head."}
    old = {"model.language_model.": "language_model.model.", "model.": ""}
    respell(tmp_path / "whole", tmp_path / "text", text | {"model.visual.": "visual."})
    respell(tmp_path / "whole", tmp_path / "old", old | {"lm_head.": "language_model.lm_head."})
    model = load_on_graph(base, "reference")
    for name in ["whole", "text", "old"]:
        model.load_adapter(adapter := read_adapter(tmp_path / name))
        assert_equal_together(model, [Case.of(name, adapter.digest, reference)])


def test_tensors_for_a_stored_layer_that_never_runs_are_left_out(tmp_path):
    """Gemma 4's files have k_proj even in the layers that share another's keys."""
    base = save_family(tmp_path / "base", "gemma4")
    kind = {"target_modules": ["k_proj"], "modules_to_save": ["k_norm"]}
    reference = train(base, tmp_path / "adapter", 0, **kind)
    for file in [base / "model.safetensors", tmp_path / "adapter" / "adapter_model.safetensors"]:
        tensors = load_file(file)
        spare = (name for name in tensors if "layers.0.self_attn.k_" in name)
        tensors |= {name.replace(".0.", ".2."): torch.rand_like(tensors[name]) for name in spare}
        save_file(tensors, file)
    model, adapter = load_on_graph(base, "reference"), read_adapter(tmp_path / "adapter")
    assert "model.layers.2.self_attn.k_proj" in adapter.loras
    model.load_adapter(adapter)
    assert_equal_together(model, [Case.of("with spares", adapter.digest, reference)])
