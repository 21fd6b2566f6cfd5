"""An adapter that would not give peft's output is refused with the cause."""

import pytest
import torch
import transformers

from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.lora import LoraLayers, chunked, fit_graph, size_bytes
from runners.pytorch.models import build_graph
from tests.support.adapters import read_adapter
from tests.support.families import save_family
from tests.support.lora import ENDS, QV, train
from tests.support.models import TINY_SIZES, load_reference, save_adapter, save_tiny_model
from tokenline.errors import AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fit_on_graph(base, folder):
    graph = build_graph(transformers.AutoConfig.from_pretrained(base))
    return fit_graph(read_adapter(folder), graph, Checkpoint(base, graph))


def assert_refused_on_both_paths(base, folder, cause):
    with pytest.raises(AdapterError, match=cause):
        LoraLayers(load_reference(base)).load(read_adapter(folder))
    with pytest.raises(AdapterError, match=cause):
        fit_on_graph(base, folder)


@pytest.mark.parametrize(
    ("config", "kind", "cause"),
    [
        ({"num_hidden_layers": 3}, {}, r"layers\.2\..* match no linear"),
        (
            {"num_hidden_layers": 1},
            {"target_modules": QV},
            r"targets model\.layers\.1\..* no tensors",
        ),
        ({"intermediate_size": 64}, {}, r"another base model: .*\(128, 64\).*\(128, 192\)"),
        ({"hidden_size": 64}, {"modules_to_save": ["norm"]}, r"another base model: .*norm"),
        ({"hidden_size": 64}, {"trainable_token_indices": [1]}, "another base model: its token"),
        ({"mlp_bias": True}, {"bias": "all"}, r"mlp\..*bias' matches no parameter"),
        (
            {},
            {"vocab_size": 520, "modules_to_save": ENDS[:1], "save_embedding_layers": False},
            "vocabulary to 520 tokens, but has no such weights for lm_head",
        ),
        (
            {},
            {"vocab_size": 520, "trainable_token_indices": [515], "save_embedding_layers": False},
            "trains token 515, but model.embed_tokens has only 512 rows",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, config, kind, cause):
    train(save_tiny_model(tmp_path / "other", **config), tmp_path / "adapter", 0, **kind)
    assert_refused_on_both_paths(base, tmp_path / "adapter", cause)


def test_replacing_the_weights_of_a_router_is_refused_on_transformers_modules(tmp_path):
    base = save_tiny_model(tmp_path / "base", "mixtral", num_local_experts=2)
    save_adapter(base, tmp_path / "adapter", target_modules=QV, modules_to_save=["gate"])
    with pytest.raises(AdapterError, match=r"replaces weights of model\.layers\.0\.mlp\.gate"):
        LoraLayers(load_reference(base)).load(read_adapter(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        (
            "gemma4_text",
            {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 16},
            "no such weights for model.embed_tokens_per_layer",
        ),
        (
            "bart",
            {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
            "which this model fixes",
        ),
    ],
)
def test_added_tokens_are_refused_where_more_than_the_ends_depend_on_the_vocabulary(
    tmp_path, family, config, cause
):
    made = transformers.AutoConfig.for_model(family, **TINY_SIZES, **config)
    loader = "AutoModelForSeq2SeqLM" if made.is_encoder_decoder else "AutoModelForCausalLM"
    getattr(transformers, loader).from_config(made).save_pretrained(tmp_path / "base")
    train(tmp_path / "base", tmp_path / "adapter", 0, vocab_size=516, target_modules=["q_proj"])
    layers = LoraLayers(load_reference(tmp_path / "base"))
    with pytest.raises(AdapterError, match=cause):
        layers.load(read_adapter(tmp_path / "adapter"))
    if family != "bart":
        with pytest.raises(AdapterError, match=cause):
            fit_on_graph(tmp_path / "base", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "kind", "cause"),
    [
        (
            "qwen3_5",
            {"modules_to_save": ["conv1d"]},
            r"replaces weights of model\.layers\.0\.linear_attn",
        ),
        ("gpt_oss", {"modules_to_save": ["experts"]}, r"replaces weights of .*mlp\.experts"),
    ],
)
def test_replacing_other_kinds_of_layer_is_refused(tmp_path, family, kind, cause):
    base = save_family(tmp_path / "base", family)
    train(base, tmp_path / "adapter", 0, target_modules=QV, **kind)
    assert_refused_on_both_paths(base, tmp_path / "adapter", cause)


def test_saved_tensors_that_equal_the_base_models_take_no_room(tmp_path):
    base = save_family(tmp_path / "base", "gpt_oss")
    kind = {"target_modules": ["lm_head"], "modules_to_save": ["mlp", "norm"]}
    adapter = read_adapter(folder := save_adapter(base, tmp_path / "adapter", spread=0, **kind))
    lora = adapter.loras["lm_head"]
    assert any("experts" in name for name in adapter.parameters)
    assert size_bytes(fit_on_graph(base, folder)[0]) == lora.a.nbytes + lora.b.nbytes
    assert (
        LoraLayers(load_reference(base)).load(adapter).size_bytes == lora.a.nbytes + lora.b.nbytes
    )


@pytest.mark.parametrize("is_flipped", [False, True])
def test_doras_norms_are_those_of_the_merged_weight(monkeypatch, is_flipped):
    monkeypatch.setattr(chunked, "_CHUNK_WEIGHTS", 200)
    weight, a, b = torch.randn(23, 37).bfloat16(), torch.randn(3, 37), torch.randn(23, 3)
    norms = chunked.merged_norms(weight.T if is_flipped else weight, a, b, is_flipped=is_flipped)
    torch.testing.assert_close(norms, (weight.float() + b @ a).norm(dim=1))
