"""Tiny random embedding and rerank models, and what transformers makes of each input alone."""

import random

import numpy as np
import torch
import transformers

from runners.pooling.load import load_model
from tokenline.pooling_contract import PoolingConfig, PoolingJob

VOCAB_SIZE = 200
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,  # neither it nor a head's 24 fills whole vectors
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 320,
    "initializer_range": 0.1,
    "pad_token_id": 1,
}
DECODER_SIZES = {"num_key_value_heads": 1, "head_dim": 24}
FAMILY_SIZES = {
    "distilbert": {"hidden_dim": 101},
    "modernbert": {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "qwen3": DECODER_SIZES,
    "gemma3_text": DECODER_SIZES | {"use_bidirectional_attention": True, "sliding_window": 16},
    "t5": {"d_kv": 24, "d_ff": 101},
}
LENGTHS = (7, 1, 300, 33, 2, 48)


def save_network(folder, family, kind=transformers.AutoModel, **config):
    """Its biases and norms are moved from their neutral values."""
    torch.manual_seed(0)
    sizes = SIZES | FAMILY_SIZES.get(family, {}) | config
    network = kind.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.1
    network.save_pretrained(folder)
    return network.eval()


def load(folder, task="embed", dtype="float32"):
    return load_model(PoolingConfig(model=str(folder), task=task, dtype=dtype, device="cpu"))


def random_jobs(lengths=LENGTHS, seed=0, **fields):
    ids = random.Random(seed).choices
    return [PoolingJob(token_ids=ids(range(VOCAB_SIZE), k=n), **fields) for n in lengths]


@torch.no_grad()
def each_alone(network, jobs):
    """The mean of each job's hidden states, or a classifier's logits."""
    results = []
    for job in jobs:
        inputs = {"input_ids": torch.tensor([job.token_ids])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if job.type_ids:
            inputs["token_type_ids"] = torch.tensor([job.type_ids])
        output = network(**inputs)[0][0]
        results.append(output.mean(dim=0) if output.ndim == 2 else output)
    return torch.stack(results).numpy()


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
