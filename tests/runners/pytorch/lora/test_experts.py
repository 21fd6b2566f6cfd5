"""LoRA on the experts and the router of a mixture, in each form that peft reads."""

import dataclasses

import pytest
import torch
import transformers

from adapters.blend import blend
from adapters.folder import read_folder
from runners.pytorch.lora import LoraLayers
from tests.support.adapters import read_adapter, write_adapter
from tests.support.families import save_family
from tests.support.lora import Case, assert_kinds_equal, load_on_graph, train, train_kinds
from tests.support.models import load_reference
from tokenline.errors import AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATHS = ["compiled", "reference"]
BOTH = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
KINDS = {
    "all-linear": {},
    "both stacks": {**BOTH, "rank_pattern": {"experts.down_proj": 3}, "use_rslora": True},
    "one stack": {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]},
}
MIXTURES = {
    "mixtral": {"by old names": {"target_modules": ["w1", "w2", "w3", "gate"]}},
    "qwen3_moe": {
        "by layer": {
            "target_modules": [],
            "target_parameters": ["1.mlp.experts.down_proj", "gate.weight", "o_proj.weight"],
            "alpha_pattern": {"gate.weight": 20},
        },
        "saved router": {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
    },
    "qwen3_5_moe": {},
    "gemma4_moe": {},
    "gpt_oss": {"router": {"target_modules": [], "target_parameters": ["router.weight"]}},
}


def write_separate(base, folder, block, names):
    """As transformers 4 had them: three linear layers for each expert."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for index, layer in enumerate(load_reference(base).model.layers):
        count, hidden, inner = layer.mlp.experts.down_proj.shape
        shapes = {"gate": (count, hidden)}
        for expert in range(count):
            sizes = zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True)
            shapes |= {f"experts.{expert}.{name}": shape for name, shape in sizes}
        for name, (outputs, inputs) in shapes.items():
            key = f"base_model.model.model.layers.{index}.{block}.{name}"
            for part, shape in {"A": (2, inputs), "B": (outputs, 2)}.items():
                tensors[f"{key}.lora_{part}.weight"] = torch.randn(shape, generator=generator) / 10
    return write_adapter(folder, tensors=tensors, target_modules=["gate", *names])


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("base"), "mixtral")


@pytest.mark.parametrize("family", MIXTURES)
def test_each_mixture_gives_pefts_logits(tmp_path, family):
    base = save_family(tmp_path / "base", family)
    trained = train_kinds(base, KINDS | MIXTURES[family], tmp_path)
    assert trained[2][0].has_stacks
    assert_kinds_equal([load_on_graph(base, path) for path in PATHS], trained)


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_a_pair_for_each_expert_gives_the_logits_of_pefts_conversion(
    tmp_path, family, block, names
):
    base = save_family(tmp_path / "base", family, mlp_only_layers=[])
    adapter = read_adapter(folder := write_separate(base, tmp_path / "old", block, names))
    case = Case.of("separate", adapter.digest, load_reference(base, folder))
    trained = [*train_kinds(base, {}, tmp_path), (adapter, case)]
    assert (case.logits - trained[0][1].logits).abs().max() > 0.01
    assert_kinds_equal([load_on_graph(base, "compiled")], trained)


def test_a_blend_of_both_forms_adds_what_peft_merges(mixtral, tmp_path):
    train(mixtral, tmp_path / "new", 0, **BOTH)
    write_separate(mixtral, tmp_path / "old", "block_sparse_moe", ["w1", "w3", "w2"])
    train(mixtral, tmp_path / "newer", 1, **KINDS["one stack"])
    weights = {"new": 0.7, "old": -0.5, "newer": 1.5}
    plain, summed = load_reference(mixtral).state_dict(), load_reference(mixtral)
    for name, weight in weights.items():
        merged = load_reference(mixtral, tmp_path / name).merge_and_unload().state_dict()
        for key, tensor in summed.state_dict().items():
            tensor += weight * (merged[key] - plain[key])
    adapter = blend({name: read_folder(tmp_path / name) for name in weights}, weights).adapter
    case = Case.of("the blend", adapter.digest, summed)
    trained = [*train_kinds(mixtral, {}, tmp_path), (adapter, case)]
    assert_kinds_equal([load_on_graph(mixtral, "compiled")], trained)


def test_stacks_that_cannot_be_applied_are_refused(mixtral, tmp_path):
    train(mixtral, tmp_path / "whole", 0, **BOTH)
    whole, model = read_adapter(tmp_path / "whole"), load_on_graph(mixtral, "reference")
    with pytest.raises(AdapterError, match=r"LoRA on experts .* transformers' own modules"):
        LoraLayers(load_reference(mixtral)).load(whole)
    with pytest.raises(AdapterError, match=r"targets .*experts\.\w+, but its weights have no"):
        model.load_adapter(dataclasses.replace(whole, loras=dict([*whole.loras.items()][1:])))
    count = transformers.AutoConfig.from_pretrained(mixtral).num_local_experts
    other = save_family(tmp_path / "other", "mixtral", num_local_experts=count + 1)
    with pytest.raises(AdapterError, match=rf"another base model: .*shape \({count}, "):
        load_on_graph(other, "reference").load_adapter(whole)
    with pytest.raises(AdapterError, match="match no experts"):
        load_on_graph(save_family(tmp_path / "dense", "llama"), "reference").load_adapter(whole)
