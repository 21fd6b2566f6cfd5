"""Published models at the default precision, against sentence-transformers."""

import numpy as np
import pytest
import torch
from huggingface_hub import list_repo_files
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.runners.pooling.support import assert_close, load
from tokenline.hub import download_files
from tokenline.pooling_contract import PoolingJob

TEXTS = [
    "",
    "Tides",
    "Why does the sea rise twice a day?",
    "The moon pulls the near side of the ocean harder than the far side. " * 12,
    "def mean(xs): return sum(xs) / len(xs)  # 3.14159, 0x7f",
    "潮汐は月の引力で起こる。Ébène, naïve, 🌊",
    "!" * 600,
]


def folder_of(name):
    wanted = (".json", ".txt", "model.safetensors")
    files = [file for file in list_repo_files(name) if file.endswith(wanted)]
    return download_files(name, [f for f in files if "/" not in f or "Pooling" in f])


def jobs_of(reference, *columns):
    encoded = reference.tokenizer(*columns, truncation=True, max_length=reference.max_seq_length)
    types = encoded.get("token_type_ids") or [()] * len(TEXTS)
    return [
        PoolingJob(token_ids=ids, type_ids=type_ids)
        for ids, type_ids in zip(encoded["input_ids"], types, strict=True)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow),
    ],
)
def test_embeddings(name):
    folder = folder_of(name)
    reference = SentenceTransformer(str(folder), device="cpu")
    model, info = load(folder, dtype="auto")
    vectors, expected = (
        model.forward(jobs_of(reference, TEXTS)),
        reference.encode(TEXTS, batch_size=1),
    )
    assert "kernels" in model.description
    assert info.is_normalized
    assert_close(np.linalg.norm(vectors, axis=1), 1, 1e-5)
    assert (vectors * expected).sum(axis=1).min() > 0.9999


@pytest.mark.slow
def test_rerank_scores():
    folder = folder_of("cross-encoder/ms-marco-MiniLM-L6-v2")
    reference = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    model, _ = load(folder, "rerank", "auto")
    queries = ["what causes tides"] * len(TEXTS)
    expected = reference.predict(list(zip(queries, TEXTS, strict=True)), batch_size=1)
    assert "kernels" in model.description
    assert_close(model.forward(jobs_of(reference, queries, TEXTS))[:, 0], expected, 1e-3)
