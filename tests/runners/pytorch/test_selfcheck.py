"""The check passes a sound model, and catches each way in which a paged one goes wrong."""

import dataclasses

import pytest
import torch

from runners.pytorch.architecture import read_architecture
from runners.pytorch.fallback.choose import load_fallback
from runners.pytorch.selfcheck import find_fault
from tests.support.models import load_reference, save_tiny_model
from tokenline.contract import RunnerConfig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def load(folder, **settings):
    config = RunnerConfig(model=str(folder), device="cpu", **settings)
    return load_fallback(config, read_architecture(config))


def fault(model, folder):
    reference = load_reference(folder)
    return find_fault(model, lambda ids: reference(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("context", [None, 30, 1])
def test_a_sound_model_passes_in_any_context(folder, context):
    assert fault(load(folder, max_model_len=context), folder) is None


@pytest.mark.parametrize(
    "mistake",
    [
        lambda span: {"start": 0, "pages": span.pages[:1]},
        lambda span: {"pages": [0, 1]},
        lambda span: {"start": span.start + 1},
        lambda span: {"num_logits": 1},
        lambda span: {"pages": [9, 9]},
    ],
    ids=["forgets the past", "mixes sequences", "reads unwritten slots", "drops rows", "raises"],
)
def test_a_faulty_model_is_caught(folder, mistake):
    model = load(folder)
    forward = model.forward
    model.forward = lambda spans: forward([dataclasses.replace(s, **mistake(s)) for s in spans])
    assert fault(model, folder)
