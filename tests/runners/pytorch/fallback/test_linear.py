import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from runners.pytorch.fallback import choose
from runners.pytorch.fallback.linear import Float16Linear, has_float16_kernels, narrow_linears
from tests.support.models import load_reference
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side

needs_fbgemm = pytest.mark.skipif(not has_float16_kernels(), reason="needs an x86 CPU with AVX2")


def with_weight(layer, change=lambda weight: weight.bfloat16().float()):
    torch.manual_seed(0)
    layer.weight.data = change(torch.randn_like(layer.weight))
    layer.bias.data.normal_()
    return layer.requires_grad_(False)


@needs_fbgemm
@pytest.mark.parametrize("layer", [nn.Linear(37, 53), Conv1D(53, 37)], ids=["Linear", "Conv1D"])
def test_a_packed_layer_stands_in_for_the_plain_one(layer):
    network = nn.Sequential(with_weight(layer))
    assert narrow_linears(network) == 1
    packed = network[0]
    assert isinstance(packed, Float16Linear)
    assert (packed.in_features, packed.out_features) == (37, 53)
    x = torch.randn(1, 37, 5).mT
    assert_close(packed(x), layer(x.contiguous()), 1e-4)
    assert_close(x @ packed.dense_weight().T + packed.bias, packed(x), 1e-4)
    assert_close(packed.weight, layer.weight, 1e-7)


@needs_fbgemm
@pytest.mark.parametrize(
    "change",
    [lambda w: w, lambda w: (w * 1e5).bfloat16().float(), lambda w: (w * 1e-7).bfloat16().float()],
    ids=["too precise", "too large", "too small"],
)
def test_weights_that_float16_cannot_hold_stay_plain(change):
    layer = with_weight(nn.Linear(37, 53), change)
    network = nn.Sequential(layer)
    assert narrow_linears(network) == 0
    assert network[0] is layer


@needs_fbgemm
def test_packing_is_the_default(tiny, load):
    assert "16-bit weights" in load(tiny("qwen2")).description


def test_other_cpus_run_in_float32(tiny, load, monkeypatch):
    monkeypatch.setattr(choose, "has_float16_kernels", lambda: False)
    model = load(tiny("qwen2"))
    assert model.description == "packed model on cpu, float32"
    ids = random_ids(10)
    [actual] = run_side_by_side(model, [ids], [[8]])
    assert_close(actual, plain_logprobs(load_reference(tiny("qwen2")), ids))
