"""Whole tiny models through the kernels, against transformers and peft."""

import dataclasses
import logging

import pytest
import torch

from adapters.blend import blend
from adapters.folder import read_folder
from runners.pytorch import load
from runners.pytorch.backends.cuda import decode_graphs, load_on_cuda, operations
from runners.pytorch.backends.cuda.kernels import attention
from runners.pytorch.backends.cuda.model import CudaModel
from tests.gpu.kernels import CPU
from tests.gpu.models import CONTEXT, check_family, check_loop, check_start, cuda_model, read
from tests.runners.pytorch.lora.kinds import TIED_KINDS
from tests.support.families import FAMILIES, LONGROPE_SWITCH, save_family
from tests.support.lora import (
    BIASED,
    QV,
    Case,
    assert_equal_together,
    save_base,
    train,
    train_kinds,
)
from tokenline.contract import RunnerConfig

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:overflow"),
]

PLAIN = {"rank 4": {}, "rank 19": {"r": 19, "target_modules": QV}}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
# Attention's programs are most of the interpreter's time, and there are some for each head.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def assert_one_batch_equals_peft(model, trained, steps):
    for adapter, case in trained:
        case.logits = case.logits[:steps]
        if adapter:
            assert model.load_adapter(adapter).vocab_size == case.logits.shape[1], case.name
    assert_equal_together(model, [case for _, case in trained])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_transformers(family):
    check_family(family, CPU, longest=LONGROPE_SWITCH + 1 if family == "phi4" else 41)


def test_every_kind_of_adapter_in_one_batch(tmp_path):
    """There are more of them than slots, so some plain ones run as patches too."""
    sizes = {"num_hidden_layers": 2, "tie_word_embeddings": True, **FEW_HEADS, **BIASED}
    base = save_base(tmp_path / "base", "llama", **sizes)
    trained = train_kinds(base, TIED_KINDS, tmp_path)
    assert_one_batch_equals_peft(cuda_model(base, CPU, num_slots=14), trained, steps=1)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3", PLAIN),
        ("phi3", PLAIN | {"rank 19": {"r": 19}, "DoRA": {"use_dora": True}}),
        ("qwen3_5", {"recurrent": {"target_modules": r".*\.in_proj_\w+"}}),
        ("gemma4", {"norms": {"target_modules": QV, "modules_to_save": ["norm", "q_norm"]}}),
        ("gpt_oss", {"experts": STACKS}),
    ],
)
def test_mixed_adapters_prefill_and_decode(tmp_path, family, kinds):
    base = save_family(tmp_path / "base", family, **FEW_HEADS)
    assert_one_batch_equals_peft(cuda_model(base, CPU), train_kinds(base, kinds, tmp_path), steps=2)


def test_a_blend_takes_the_slots_that_its_part_gave_up(tmp_path):
    base = save_family(tmp_path / "base", "llama", num_hidden_layers=1, **FEW_HEADS)
    reference = train(base, tmp_path / "a", 0, r=13)
    train(base, tmp_path / "b", 1, r=9)
    parts = {name: read_folder(tmp_path / name) for name in "ab"}
    model = cuda_model(base, CPU, num_slots=2)
    part = parts["a"].adapter
    assert_one_batch_equals_peft(model, [(part, Case.of("a", part.digest, reference))], steps=1)
    model.unload_adapter(part.digest)

    reference.load_adapter(tmp_path / "b", "b")
    reference.add_weighted_adapter(["default", "b"], [0.7, -0.4], "sum", combination_type="cat")
    reference.set_adapter("sum")
    mixed = blend(parts, {"a": 0.7, "b": -0.4}).adapter
    assert_one_batch_equals_peft(model, [(mixed, Case.of("sum", mixed.digest, reference))], steps=2)
    assert len(model.slots.assign({mixed.digest: model.adapters[mixed.digest]})[mixed.digest]) == 2


def test_the_loop_gives_what_it_gives_on_the_reference():
    check_loop(CPU, num_tokens=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_self_check_passes(dtype):
    check_start("qwen3", dtype, CPU, num_hidden_layers=1, **FEW_HEADS)


@pytest.mark.parametrize(
    ("dtype", "factor", "passes"),
    [(torch.float16, 1.15, True), (torch.float16, 2, False), (torch.float32, 1.15, False)],
    ids=str,
)
def test_only_16_bits_may_be_as_far_off_as_rounding_takes_a_deep_model(
    tmp_path, monkeypatch, dtype, factor, passes
):
    base = save_family(tmp_path, "llama", num_hidden_layers=1, **FEW_HEADS)
    forward = CudaModel.forward
    monkeypatch.setattr(CudaModel, "forward", lambda *args: forward(*args) * factor)
    config = RunnerConfig(model=str(base), device="cpu", uses_adapters=False)
    assert bool(load_on_cuda(config, *read(base), CONTEXT, dtype)) == passes


def _no_compiler(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("target", "name", "broken", "cause"),
    [
        (attention, "attend", lambda queries, *_, **__: queries, "off the plain forward pass"),
        (attention, "store", _no_compiler, "no C compiler"),
        (operations, "add_lora", lambda *_: None, "LoRA kernels"),
        (
            decode_graphs.DecodeGraphs,
            "replay",
            lambda self, size: self._logits[:size].zero_(),
            "off the plain",
        ),
        (decode_graphs.DecodeGraphs, "__init__", _no_compiler, "no C compiler"),
    ],
)
def test_a_failure_at_the_start_is_a_warning(
    tmp_path, monkeypatch, caplog, target, name, broken, cause
):
    base = save_family(tmp_path, "llama", num_hidden_layers=1, **FEW_HEADS)
    monkeypatch.setattr(target, name, broken)
    config = RunnerConfig(model=str(base), device="cpu")
    with caplog.at_level(logging.WARNING, "tokenline"):
        assert load_on_cuda(config, *read(base), CONTEXT, torch.float32) is None
    assert "plain PyTorch runs the model" in caplog.text and cause in caplog.text


def test_the_reference_back_end_takes_over(tmp_path, monkeypatch, caplog):
    """The device is not there, so the CUDA back end fails. The CPU then stands in for it."""
    reference = load._reference

    def on_the_cpu(config, *rest):
        return reference(dataclasses.replace(config, device="cpu"), *rest)

    monkeypatch.setattr(load, "pick_device", lambda name: "cuda:99")
    monkeypatch.setattr(load, "check_fit", lambda *_: None)  # which asks the device for its memory
    monkeypatch.setattr(load, "_reference", on_the_cpu)
    config = RunnerConfig(model=str(save_family(tmp_path, "llama")), dtype="float32")
    assert load.load_model(config).description.startswith("reference model")
    assert "The CUDA kernels failed" in caplog.text
