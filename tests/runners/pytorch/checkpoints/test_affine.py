"""AWQ, GPTQ and compressed-tensors checkpoints give the weights that were packed into them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from runners.pytorch.backends.reference import plain_logits
from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.checkpoints.blocks import Quantized
from runners.pytorch.models import build_graph
from runners.pytorch.ops import NotCoveredError
from tests.support.affine import FORMS, pack, save_affine
from tests.support.gguf_files import random_model
from tests.support.stepping import assert_close, plain_logprobs, random_ids

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
DOWN = "model.layers.0.mlp.down_proj"


def open_folder(folder):
    graph = build_graph(transformers.AutoConfig.from_pretrained(folder))
    return graph, Checkpoint(folder, graph)


def test_the_packer_of_these_tests_gives_the_words_that_the_libraries_write():
    # From `pack` of AutoGPTQ 0.7.1's QuantLinear, for the codes 0, 1, 2, ... modulo 2 ** bits.
    assert pack(torch.arange(8)[None], 4).tolist() == [[0x76543210]]
    words = pack(torch.arange(32)[None] % 8, 3).view(torch.uint32).tolist()
    assert words == [[0x88FAC688, 0xC688FAC6, 0xFAC688FA]]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_weights(form, tmp_path):
    model = random_model("llama", **SIZES, num_hidden_layers=1)
    save_affine(tmp_path, model, **FORMS[form])
    _, checkpoint = open_folder(tmp_path)
    assert isinstance(checkpoint.stored(f"{DOWN}.weight"), Quantized) == ("widened" not in form)
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(checkpoint[name], expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("form", ["awq", "gptq, act-order"])
def test_experts_stay_quantized(form, tmp_path):
    model = random_model("qwen3_moe", **SIZES, moe_intermediate_size=64, num_hidden_layers=1)
    save_affine(tmp_path, model, **FORMS[form] | {"group": 32})
    graph, checkpoint = open_folder(tmp_path)
    stored = checkpoint.stored_expert("model.layers.0.mlp.experts.gate_up_proj", 2)
    assert isinstance(stored, Quantized)
    ids = random_ids(20)
    assert_close(
        plain_logits(graph, checkpoint, [ids])[0].log_softmax(-1), plain_logprobs(model, ids)
    )


@pytest.mark.parametrize(
    ("form", "changed", "reason"),
    [
        ("awq", {"scales": torch.ones(2, 64)}, "no .*scales of the shape"),
        ("gptq", {"g_idx": torch.full((256,), 9, dtype=torch.int32)}, "groups that it does not"),
        ("compressed", {"weight_shape": torch.tensor([128, 7])}, "does not fit its codes"),
    ],
)
def test_tensors_that_do_not_fit_together_are_refused(form, changed, reason, tmp_path):
    tensors = save_affine(tmp_path, random_model("llama", **SIZES), **FORMS[form])
    changed = {f"{DOWN}.{leaf}": tensor for leaf, tensor in changed.items()}
    save_file(tensors | changed, tmp_path / "model.safetensors")
    with pytest.raises(NotCoveredError, match=reason):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "checkpoint_format": "marlin"},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "transform_config": {1: 1},
        },
    ],
)
def test_other_layouts_are_left_to_transformers(quantization, tmp_path):
    config = {"model_type": "llama", "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(NotCoveredError, match="in a form that has no kernels"):
        open_folder(tmp_path)
