"""Whole models in 4, 8 and 16 bits, against transformers and peft in float32."""

import os

import gguf
import pytest
import torch

from runners.pytorch.backends.cpu import precision, verify
from runners.pytorch.checkpoints import quantizing
from runners.pytorch.checkpoints.blocks import GGUF_TYPES
from runners.pytorch.checkpoints.quantize import quantize
from tests.support import models
from tests.support.adapters import read_adapter
from tests.support.families import save_family
from tests.support.stepping import run_side_by_side
from tokenline.errors import StartupError

from .kit import noise
from .test_model import CHUNKS, SEQUENCES, compile_folder, expected_logprobs, save_model

# Rows of each length: whole K-quant blocks, groups of 32, and neither.
SIZES = {
    "initializer_range": 0.04,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
IDS = SEQUENCES[1]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "cache_folder", lambda _: tmp_path / "cache")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16, **SIZES)


@pytest.fixture(scope="module")
def lora(folder, tmp_path_factory):
    return models.save_adapter(folder, tmp_path_factory.mktemp("lora"), use_dora=True)


def share_off(actual, expected):
    return (actual - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm()


def logprobs(loaded):
    return run_side_by_side(loaded, [IDS], [[30]])[0]


@pytest.mark.parametrize(
    ("settings", "words", "most"),
    [
        (
            {"quantization": "int4"},
            "Q4_K and Q5_1 and Q5_K and Q8_0 and bfloat16 weights, float16 KV",
            0.3,
        ),
        ({"quantization": "int8", "kv_cache_dtype": "float32"}, "float32 KV", 0.05),
        (
            {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"},
            "bfloat16 weights, bfloat16 KV",
            0.05,
        ),
        ({"kv_cache_dtype": "float16"}, "bfloat16 weights, float16 KV", 0.005),
    ],
)
def test_it_stays_near_peft_with_the_same_bits_in_any_batch(
    folder, lora, monkeypatch, settings, words, most
):
    monkeypatch.setattr(precision, "has_bfloat16_dot", lambda *_: True)  # or it is emulated
    loaded, adapter = compile_folder(folder, **settings), read_adapter(lora)
    assert words in loaded.description
    loaded.load_adapter(adapter)
    digests = [None, adapter.digest, adapter.digest, None]
    together = run_side_by_side(loaded, SEQUENCES, CHUNKS, digests)
    for ids, digest, actual in zip(SEQUENCES, digests, together, strict=True):
        assert torch.equal(run_side_by_side(loaded, [ids], [[]], [digest])[0], actual)
        assert 1e-5 < share_off(actual, expected_logprobs(folder, ids, digest and lora)) < most


def test_experts_are_quantized(tmp_path):
    save_family(tmp_path, "mixtral", hidden_size=64, intermediate_size=96)
    loaded = compile_folder(tmp_path, quantization="int8")
    layers = loaded.weights.layers
    assert {layers[name].format.name for name in layers if "experts" in name} == {"Q8_0"}
    assert share_off(logprobs(loaded), expected_logprobs(tmp_path, IDS)) < 0.1


@pytest.mark.parametrize(("name", "plain"), [("Q4_K", "Q4_0"), ("Q5_K", "Q5_0")])
def test_our_rounding_is_closer_than_ggufs_plain_one_of_the_same_size(name, plain):
    weight, kind = noise(64, 512) * noise(64, 1).exp() / 50, gguf.GGMLQuantizationType
    weight[0], weight[1], weight[2] = 0, 0.25, weight[2].abs()
    ours = quantize(weight, GGUF_TYPES[name]).blocks.numpy()
    theirs = gguf.quantize(weight.numpy(), kind[plain])
    our_error = torch.from_numpy(gguf.dequantize(ours, kind[name])) - weight
    their_error = torch.from_numpy(gguf.dequantize(theirs, kind[plain])) - weight
    assert ours.nbytes == theirs.nbytes and our_error.norm() < 0.95 * their_error.norm()


def test_the_cache_is_used_until_it_is_damaged_or_the_weights_change(tmp_path, monkeypatch):
    def start():
        made.clear()
        return logprobs(compile_folder(folder, quantization="int8"))

    folder, made = save_model(tmp_path / "model", **SIZES), []
    monkeypatch.setattr(quantizing, "quantize", lambda *args: made.append(1) or quantize(*args))
    first, files = start(), list((tmp_path / "cache").rglob("*.npy"))
    assert len(made) == len(files) > 0
    assert torch.equal(start(), first) and not made
    os.truncate(files[0], 200)
    assert torch.equal(start(), first) and len(made) == 1
    save_model(folder, seed=1, **SIZES)
    assert share_off(start(), expected_logprobs(folder, IDS)) < 0.05 and len(made) == len(files)


def test_a_cache_that_cannot_be_written_costs_one_warning(folder, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr(quantizing, "cache_folder", lambda _: tmp_path / "file")
    assert "Q8_0" in compile_folder(folder, quantization="int8").description
    assert caplog.text.count("cannot be cached") == 1


def test_a_passed_self_check_is_remembered_for_the_same_files_and_settings(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model", **SIZES)
    monkeypatch.setattr(verify, "kernel_folder", lambda: tmp_path)
    compile_folder(folder, quantization="int8")
    monkeypatch.setattr(verify, "find_fault", lambda *_: "it ran again")
    compile_folder(folder, quantization="int8")
    with pytest.raises(StartupError, match="it ran again"):
        compile_folder(folder, quantization="int4")
    save_model(folder, seed=1, **SIZES)
    with pytest.raises(StartupError, match="it ran again"):
        compile_folder(folder, quantization="int8")
