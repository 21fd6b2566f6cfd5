"""On a quantized base, an adapter gives what peft gives on the dequantized weights."""

import re

import pytest
from typer.testing import CliRunner

from adapters.blend import blend
from adapters.folder import read_folder
from tests.runners.pytorch.lora.kinds import TIED_KINDS
from tests.support.affine import FORMS, save_affine
from tests.support.gguf_files import random_model, round_weights, write_model
from tests.support.lora import Case, assert_kinds_equal, load_on_graph, train, train_kinds
from tests.support.runners import byte_tokenizer
from tokenline.cli import app
from tokenline.hub import model_folder
from tokenline.text.codec import Codec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "head_dim": 16,
    "initializer_range": 0.05,
}
# The kinds that read the base's weights, or take their place.
KINDS = [
    "DoRA with biases",
    "DoRA on the ends",
    "both ends, kept tied",
    "saved head",
    "trainable tokens",
    "added rows alone",
    "added and saved",
]
TOLERANCES = {"reference": 1e-3, "compiled": 0.05}  # the kernels round activations to 8 bits


def save_both(folder, model, kind="Q4_0"):
    """The model as a GGUF, and with the same values for transformers."""
    round_weights(model, kind).save_pretrained(folder / "widened")
    return write_model(folder / "model.gguf", model, kind), folder / "widened"


def assert_on_both_paths(source, trained):
    for path, tolerance in TOLERANCES.items():
        assert_kinds_equal([load_on_graph(model_folder(str(source)), path)], trained, tolerance)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    model = random_model("llama", **SIZES, tie_word_embeddings=True)
    return save_both(tmp_path_factory.mktemp("tied"), model)


def test_each_kind_and_a_blend(tied, tmp_path):
    file, widened = tied
    trained = train_kinds(widened, {name: TIED_KINDS[name] for name in KINDS}, tmp_path)
    weights = {"first": 0.7, "second": -1.2}
    for seed, name in enumerate(weights):
        reference = train(widened, tmp_path / name, seed)
    reference.load_adapter(tmp_path / "first", "first")
    reference.add_weighted_adapter(["first", "default"], [*weights.values()], "blend", "cat")
    reference.set_adapter("blend")
    blended = blend({name: read_folder(tmp_path / name) for name in weights}, weights).adapter
    assert_on_both_paths(file, [*trained, (blended, Case.of("blend", blended.digest, reference))])


def test_experts_and_reordered_heads(tmp_path):
    sizes = {"moe_intermediate_size": 32, "linear_value_head_dim": 32, "num_experts_per_tok": 5}
    file, widened = save_both(tmp_path, random_model("qwen3_5_moe", **SIZES | sizes))
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    kinds = {
        "experts": {"target_modules": ["q_proj"], "target_parameters": stacks},
        "DoRA": {"target_modules": ["in_proj_qkv", "in_proj_z", "out_proj"], "use_dora": True},
    }
    assert_on_both_paths(file, train_kinds(widened, kinds, tmp_path))


def test_act_order(tmp_path):
    model = random_model("llama", **SIZES)
    save_affine(tmp_path / "gptq", model, **FORMS["gptq, act-order"])
    model.save_pretrained(tmp_path / "widened")
    trained = train_kinds(tmp_path / "widened", {"DoRA": {"use_dora": True}}, tmp_path)
    assert_on_both_paths(tmp_path / "gptq", trained)


def test_an_adapter_may_bring_a_vocabulary_and_merges_alone(tied, tmp_path):
    byte_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    files["tokenizer_config.json"] = b'{"tokenizer_class": "GPT2Tokenizer"}'
    codec = Codec.load(model_folder(str(tied[0]))).for_adapter(files)
    assert codec.decode(byte_tokenizer().encode("a name")) == "a name"


def test_an_adapter_brings_its_own_tokenizer(tied, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<pirate>"])
    tokenizer.save_pretrained(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    codec = Codec.load(model_folder(str(tied[0]))).for_adapter(files)
    assert codec.decode(tokenizer.encode("a <pirate>")) == "a <pirate>"


def test_check_passes_a_gguf_and_its_adapter(tied, tmp_path):
    file, widened = tied
    train(widened, tmp_path, 0, use_dora=True)
    arguments = ["check", str(file), "--prompt-tokens", "70", "--adapter", str(tmp_path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert re.findall(r" (ok|MISMATCH)$", result.stdout, re.MULTILINE) == ["ok"] * 2, result.output
    assert "tolerance  for 8 bits" in result.stdout
