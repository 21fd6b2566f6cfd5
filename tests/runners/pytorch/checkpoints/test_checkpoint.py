"""Each layout of published checkpoints gives the tensors that transformers reads from it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from runners.pytorch.checkpoints import Checkpoint
from runners.pytorch.models import build_graph
from runners.pytorch.ops import NotCoveredError
from tests.support.families import save_family
from tests.support.models import load_reference

EXPERTS = "model.layers.0.mlp.experts"


def read(folder):
    graph = build_graph(transformers.AutoConfig.from_pretrained(folder))
    return graph, Checkpoint(folder, graph)


def stored(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    contiguous = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    save_file(contiguous, folder / "model.safetensors")


def assert_holds(folder, expected):
    graph, checkpoint = read(folder)
    for name in graph.tensors:
        assert torch.equal(checkpoint[name].float(), expected[name].float()), name


@pytest.mark.parametrize(("name", "module"), [("qwen3_moe", "4.up_proj"), ("mixtral", "4.w3")])
def test_experts_are_read_one_by_one_stacked_or_transposed(tmp_path, name, module):
    folder = save_family(tmp_path, name)
    assert any(key.endswith(f"experts.{module}.weight") for key in stored(folder))
    expected = {key: each.clone() for key, each in load_reference(folder).state_dict().items()}
    assert_holds(folder, expected)
    store(folder, expected)
    assert_holds(folder, expected)
    store(folder, {key: each.mT if each.ndim == 3 else each for key, each in expected.items()})
    assert_holds(folder, expected)


def test_mxfp4_experts_are_widened_as_transformers_widens_them(tmp_path):
    folder = save_family(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=96)
    widened, packed = stored(folder), stored(folder)
    for name in [name for name, each in widened.items() if each.ndim == 3]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales)
    store(folder, widened)
    graph, checkpoint = read(folder)
    expected = {name: checkpoint[name].clone() for name in graph.tensors}
    store(folder, packed)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    assert_holds(folder, expected)


def test_a_saved_head_is_preferred_to_the_tie(tmp_path):
    folder = save_family(tmp_path, "qwen2")
    tensors = stored(folder)
    embedding = tensors["model.embed_tokens.weight"]
    for head, is_tied in [(None, True), (embedding, True), (-embedding, False)]:
        store(folder, tensors | ({} if head is None else {"lm_head.weight": head}))
        _, checkpoint = read(folder)
        assert checkpoint.is_tied == is_tied
        assert torch.equal(checkpoint["lm_head.weight"], embedding if is_tied else -embedding)


@pytest.mark.parametrize("name", ["lm_head.weight", f"{EXPERTS}.3.down_proj.weight"])
def test_a_tensor_that_is_missing_misshapen_or_no_float_is_refused(tmp_path, name):
    folder = save_family(tmp_path, "qwen3_moe")
    tensors = stored(folder)
    tensor = tensors.pop(name)
    for change in [{}, {name: tensor[1:]}, {name: tensor.to(torch.int8)}]:
        store(folder, tensors | change)
        with pytest.raises(NotCoveredError, match=f"no {name} of the shape"):
            read(folder)


def test_a_damaged_file_is_refused(tmp_path):
    folder = save_family(tmp_path, "llama")
    (folder / "model.safetensors").write_bytes(b"not tensors")
    with pytest.raises(NotCoveredError, match="no readable safetensors"):
        read(folder)
