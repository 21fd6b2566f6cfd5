"""A GGUF gives the logits that transformers gives for the model it was made from."""

import logging

import gguf
import numpy as np
import pytest
import torch
import transformers

from runners.pytorch.backends.reference import plain_logits
from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.checkpoints.blocks import GGUF_TYPES
from runners.pytorch.checkpoints.network import widened_network
from runners.pytorch.models import build_graph
from tests.support.families import FAMILIES
from tests.support.gguf_files import random_model, round_weights, write_model
from tests.support.stepping import assert_close, plain_logprobs, random_ids
from tokenline.errors import StartupError
from tokenline.hub import model_folder

IDS = random_ids(110)  # past every window, and LongRoPE's switch
# A GGUF cannot state these settings of the tiny models, so they take the real models' values.
AS_RELEASED = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": ["full_attention"] * 2},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": None},
}


def open_gguf(path):
    folder = model_folder(str(path))
    config = transformers.AutoConfig.from_pretrained(folder)
    graph = build_graph(config)
    return config, graph, Checkpoint(folder, graph)


def assert_same_logprobs(path, model):
    config, graph, checkpoint = open_gguf(path)
    expected = plain_logprobs(model, IDS)
    assert_close(plain_logits(graph, checkpoint, [IDS])[0].log_softmax(-1), expected)
    # What `tokenline check` compares with.
    network = widened_network(transformers.AutoModelForCausalLM, config, checkpoint, torch.float32)
    assert_close(plain_logprobs(network.eval(), IDS), expected)
    return checkpoint


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "ministral"])
def test_each_family_gives_transformers_logits(family, tmp_path):
    model = random_model(family, **AS_RELEASED.get(family, {}))
    assert_same_logprobs(write_model(tmp_path / "model.gguf", model), model)


@pytest.mark.parametrize(("period", "slides"), [(0, "yyy"), (1, "nnn"), (2, "yny")])
def test_a_period_of_sliding_windows_means_what_it_does_to_llama_cpp(period, slides, tmp_path):
    kinds = ["sliding_attention" if flag == "y" else "full_attention" for flag in slides]
    sizes = AS_RELEASED["gemma3"] | {"num_hidden_layers": 3, "layer_types": kinds}
    model = random_model("gemma3", **sizes)
    metadata = {"gemma3.attention.sliding_window_pattern": period}
    assert_same_logprobs(write_model(tmp_path / "a.gguf", model, metadata=metadata), model)


def test_blocks_stay_whole_when_heads_are_put_back_in_order(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "linear_value_head_dim": 32}
    model = round_weights(random_model("qwen3_5_moe", **sizes), "Q8_0")
    checkpoint = assert_same_logprobs(write_model(tmp_path / "model.gguf", model, "Q8_0"), model)
    layer = "model.layers.0"
    assert checkpoint.stored(f"{layer}.linear_attn.out_proj.weight").input_order is not None
    assert checkpoint.stored_expert(f"{layer}.mlp.experts.gate_up_proj", 3).kind.name == "Q8_0"


def test_fused_projections_are_taken_apart(llama, tmp_path):
    def fuse(tensors):
        for leaf in ("weight", "bias"):
            parts = [tensors.pop(f"blk.1.attn_{part}.{leaf}") for part in "qkv"]
            tensors[f"blk.1.attn_qkv.{leaf}"] = torch.cat(parts)

    assert_same_logprobs(write_model(tmp_path / "model.gguf", llama, change=fuse), llama)


def test_the_delta_nets_fused_projections_are_taken_apart(tmp_path):
    def fuse(tensors):
        for whole, *parts in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ):
            pair = [tensors.pop(f"blk.2.{part}.weight") for part in parts]
            tensors[f"blk.2.{whole}.weight"] = torch.cat(pair)

    model = random_model("qwen3_5")
    assert_same_logprobs(write_model(tmp_path / "model.gguf", model, change=fuse), model)


def test_layers_that_predict_further_tokens_are_left_out(llama, tmp_path):
    extra = {"blk.2.nextn.eh_proj.weight": torch.ones(4, 4)}
    metadata = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    path = write_model(
        tmp_path / "a.gguf", llama, metadata=metadata, change=lambda x: x.update(extra)
    )
    assert_same_logprobs(path, llama)


@pytest.mark.parametrize(
    "name", [*GGUF_TYPES, "Q2_K", "Q3_K", "IQ4_XS", "IQ2_XXS", "IQ4_NL", "MXFP4"]
)
def test_each_type_has_the_values_that_the_gguf_package_reads(name, tmp_path, caplog):
    kind = gguf.GGMLQuantizationType[name]
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    # Any bytes are blocks. With the seventh bit clear, their 16-bit scales are below 2.
    blocks = np.random.default_rng(0).integers(0, 256, (8, 256 // numbers * size), np.uint8) & 0xBF
    if name == "MXFP4":  # exponents as models have them
        blocks[:, ::size] = 110 + blocks[:, ::size] % 20
    model = random_model(
        "llama", hidden_size=256, num_attention_heads=2, head_dim=4, vocab_size=300
    )
    path = write_model(
        tmp_path / "a.gguf",
        model,
        change=lambda x: x.update({"blk.0.attn_q.weight": (kind, blocks)}),
    )
    with caplog.at_level(logging.INFO, "tokenline"):
        stored = open_gguf(path)[2].stored("model.layers.0.self_attn.q_proj.weight")
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))[[0, 2, 1, 3, 4, 6, 5, 7]]
    if name in GGUF_TYPES:
        assert (stored.kind.name, caplog.messages) == (name, [])
        assert torch.equal(stored.float(), expected)
    else:
        wide = "Q8_0" if name in ("IQ4_NL", "MXFP4") else "F16"
        assert caplog.messages == [f"Tensors with no kernel are widened: 1 from {name} to {wide}."]
        assert torch.equal(stored.float(), expected if wide == "Q8_0" else expected.half().float())


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"blk.1.ffn_up.weight": None}, "no model.layers.1.mlp.up_proj.weight of the shape"),
        ({"blk.0.attn_k.weight": torch.ones(30, 96)}, "k_proj.weight does not fit its heads"),
        ({"output.bias": torch.ones(515)}, "lm_head.bias, which its family does not have"),
        ({"output.weight": (gguf.GGMLQuantizationType.I8, np.ones((515, 96), np.int8))}, "in I8"),
    ],
)
def test_tensors_that_do_not_fit_stop_the_start(tensors, reason, llama, tmp_path):
    def change(stored):
        for name, tensor in tensors.items():
            stored.pop(name) if tensor is None else stored.update({name: tensor})

    with pytest.raises(StartupError, match=f"The GGUF cannot be loaded: .*{reason}"):
        open_gguf(write_model(tmp_path / "a.gguf", llama, change=change))
