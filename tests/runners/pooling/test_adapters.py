"""LoRA adapters on embedding and rerank models, against peft."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.runners.pooling.support import (
    assert_close,
    each_alone,
    load,
    random_jobs,
    save_network,
)
from tests.support.adapters import read_adapter
from tokenline.errors import AdapterError

KINDS = {
    "all linear": {},
    "DoRA": {"use_dora": True},
    "rsLoRA with biases": {"use_rslora": True, "bias": "all"},
    "a rank above the width": {"r": 128},
}
BERT_KINDS = KINDS | {
    "embeddings": {"target_modules": ["word_embeddings", "query"]},
    "saved norms": {"target_modules": ["value"], "modules_to_save": ["LayerNorm"]},
}


def train(kind, base, folder, seed=0, **config):
    """Save an adapter, and return it with what peft makes of its folder."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config}
    model = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, save_embedding_layers=False)
    reference = peft.PeftModel.from_pretrained(kind.from_pretrained(base), folder).eval()
    return read_adapter(folder), reference


@pytest.mark.parametrize(
    ("family", "task", "dtype", "kinds"),
    [
        ("bert", "embed", "float32", BERT_KINDS),
        ("bert", "embed", "auto", KINDS),
        ("qwen3", "embed", "float32", KINDS),
        ("deberta-v2", "embed", "float32", {"all linear": {}}),
        ("bert", "rerank", "auto", KINDS),
        ("xlm-roberta", "rerank", "auto", {"all linear": {}}),
        ("distilbert", "rerank", "auto", {"all linear": {}}),
        ("modernbert", "rerank", "auto", {"all linear": {}}),
        ("qwen3", "rerank", "auto", {"all linear": {}}),
    ],
)
def test_adapters_in_one_batch_equal_peft(tmp_path, family, task, dtype, kinds):
    kind, task_type = transformers.AutoModel, "FEATURE_EXTRACTION"
    if task == "rerank":
        kind, task_type = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
    network = save_network(tmp_path / "base", family, kind, num_labels=1)
    model, _ = load(tmp_path / "base", task, dtype)
    plain = random_jobs([9, 60, 1])
    jobs, expected = [*plain], [*each_alone(network, plain)]
    for seed, (name, config) in enumerate(kinds.items()):
        adapter, reference = train(
            kind, tmp_path / "base", tmp_path / name, seed, task_type=task_type, **config
        )
        assert model.load_adapter(adapter).vocab_size == 200
        jobs += [replace(job, adapter=adapter.digest) for job in plain]
        expected += [*each_alone(reference, plain)]
        assert np.abs(np.subtract(expected[-3:], expected[:3])).max() > 0.02, name
    order = np.random.default_rng(0).permutation(len(jobs))
    tolerance = 5e-3 if (task, dtype) == ("embed", "auto") else 2e-4
    assert_close(model.forward([jobs[i] for i in order]), np.array(expected)[order], tolerance)


def test_an_adapter_of_another_model_is_refused(tmp_path):
    save_network(tmp_path / "base", "bert")
    save_network(tmp_path / "other", "bert", hidden_size=48)
    adapter, _ = train(transformers.AutoModel, tmp_path / "other", tmp_path / "adapter")
    with pytest.raises(AdapterError, match="48"):
        load(tmp_path / "base")[0].load_adapter(adapter)
