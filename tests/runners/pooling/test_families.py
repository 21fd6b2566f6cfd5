"""Each kind of network, batched with no padding, against transformers on each input alone."""

import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runners.pooling.kernels import encoder
from runners.pooling.kernels.families import FAMILIES
from runners.pytorch.backends.cpu.vectors import AVX2, PORTABLE
from tests.runners.pooling.support import (
    assert_close,
    each_alone,
    load,
    random_jobs,
    save_network,
)
from tokenline.errors import StartupError
from tokenline.pooling_contract import PoolingJob

CLASSIFIER = transformers.AutoModelForSequenceClassification
KERNELS, PACKED, SERIAL = "kernels", "packed", "one input at a time"


@pytest.mark.parametrize(
    ("family", "path"),
    [
        *((family, KERNELS) for family in FAMILIES),
        ("electra", PACKED),
        ("modernbert", PACKED),
        ("gemma3_text", PACKED),
        ("qwen3", PACKED),
        ("deberta-v2", SERIAL),
        ("t5", SERIAL),
    ],
)
def test_embeddings_equal_transformers(tmp_path, family, path):
    network = save_network(tmp_path, family)
    model, info = load(tmp_path)
    jobs = random_jobs()
    assert path in model.description
    assert (info.dimensions, info.vocab_size, info.is_normalized) == (72, 200, False)
    assert_close(
        model.forward(jobs), each_alone(network.encoder if family == "t5" else network, jobs)
    )


@pytest.mark.parametrize(
    ("family", "path"),
    [
        *((family, KERNELS) for family in FAMILIES),
        ("electra", PACKED),
        ("modernbert", PACKED),
        ("qwen3", PACKED),
        ("deberta-v2", SERIAL),
    ],
)
def test_scores_equal_transformers(tmp_path, family, path):
    network = save_network(tmp_path, family, CLASSIFIER, num_labels=1)
    model, info = load(tmp_path, "rerank", "auto")
    jobs = [*random_jobs(), PoolingJob(token_ids=[5, 6, 1, 7, 1, 1])]  # 1 is the padding token
    if family in ("bert", "electra"):
        jobs.append(PoolingJob(token_ids=[5, 6, 7, 8, 9], type_ids=[0, 0, 1, 1, 1]))
    assert path in model.description
    assert info.dimensions == 1
    assert_close(model.forward(jobs), each_alone(network, jobs))


@pytest.mark.parametrize(("family", "length"), [("bert", 320), ("roberta", 318), ("mpnet", 318)])
def test_inputs_as_long_as_the_context_run_in_a_batch_of_any_size(tmp_path, family, length):
    network = save_network(tmp_path, family)
    model, info = load(tmp_path)
    jobs = random_jobs([length] * 7)
    assert info.context_length == length
    assert 7 * length > encoder.FIRST_ROWS
    assert_close(model.forward(jobs), each_alone(network, jobs))
    with pytest.raises((ValueError, IndexError, RuntimeError)):
        model.forward([PoolingJob(token_ids=[5] * (length + 1))])


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(None, id="this CPU's"),
        pytest.param(AVX2, id="AVX2", marks=pytest.mark.slow),
        pytest.param(PORTABLE, id="portable", marks=pytest.mark.slow),
    ],
)
def test_the_default_precision_is_close_and_the_same_in_any_batch(tmp_path, monkeypatch, tile):
    if tile == AVX2 and "avx2" not in encoder.cpu_features():
        pytest.skip("it needs AVX2")
    if tile:
        monkeypatch.setattr(encoder, "best_tile", lambda features: tile)
    network = save_network(tmp_path, "bert")
    model, _ = load(tmp_path, dtype="auto")
    jobs = random_jobs()
    together = model.forward(jobs)
    assert KERNELS in model.description
    assert_close(together, each_alone(network, jobs), 5e-3)
    assert_close(together, [model.forward([job])[0] for job in jobs], 1e-6)


def test_kernels_that_fail_the_self_check_give_way_to_pytorch(tmp_path, monkeypatch, caplog):
    network = save_network(tmp_path, "bert")
    swapped = FAMILIES["bert"]._replace(key="attention.self.value", value="attention.self.key")
    monkeypatch.setitem(FAMILIES, "bert", swapped)
    with caplog.at_level(logging.WARNING, "tokenline"):
        model, _ = load(tmp_path)
    assert "differ from transformers'" in caplog.text
    assert PACKED in model.description
    assert_close(model.forward(random_jobs()), each_alone(network, random_jobs()))


def test_a_decoder_runs_in_bfloat16_when_asked(tmp_path):
    network = save_network(tmp_path, "qwen3")
    model, _ = load(tmp_path, dtype="bfloat16")
    assert (model.network.dtype, PACKED in model.description) == (torch.bfloat16, True)
    assert_close(model.forward(random_jobs()), each_alone(network, random_jobs()), 0.1)


def test_a_missing_tensor_is_named(tmp_path):
    save_network(tmp_path, "bert")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["encoder.layer.1.output.dense.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"have no encoder\.layer\.1\.output\.dense\.bias"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "cause"),
    [
        ("bert", transformers.AutoModel, "have no classifier"),
        ("qwen3", transformers.AutoModelForCausalLM, "must be a sequence classifier"),
    ],
)
def test_a_model_with_no_classifier_cannot_rerank(tmp_path, family, kind, cause):
    save_network(tmp_path, family, kind)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, "rerank")
