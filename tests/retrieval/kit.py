"""Embedding and rerank models for tests, as sentence-transformers itself saves them."""

import contextlib
import functools

import numpy as np
import torch
import transformers

from tests.runners.pooling.support import save_network
from tokenline import repository
from tokenline.engine import Engine
from tokenline.hub import Role, model_folder
from tokenline.settings import Settings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Why does the sea rise twice a day?"
TEXTS = [
    "Bread needs yeast, flour and time.",
    "The moon pulls on the ocean, which makes the tides.",
    "",
    "  潮汐は月の引力で起こる。Ébène, naïve, 🌊 [SEP] \r\n",
    "Sailors read the tide tables before they leave port. " * 9,
]
LONG_TEXT = " ".join(f"wave number {i} breaks" for i in range(400))


@functools.cache
def hub_model(name):
    return model_folder(name, Role("TOKENLINE_MODEL", repository.why_not_servable))


def save_tiny_network(folder, family="bert", kind=transformers.AutoModel, tokenizer=None, **config):
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(hub_model(MINILM))
    tokenizer.save_pretrained(folder)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 24,
        "pad_token_id": tokenizer.pad_token_id,
    }
    save_network(folder, family, kind, **sizes | config)
    return folder


def save_tiny_embedder(folder, *, pooling=None, dense=None, **options):
    """Add sentence-transformers' files to the network in `folder`. Returns that library's model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Transformer(str(folder)),
        modules.Pooling(24, **pooling or {}),
        *([modules.Dense(24, dense)] if dense else []),
        modules.Normalize(),
    ]
    saved = folder.with_name(f"{folder.name}-embedder")
    SentenceTransformer(modules=layers, device="cpu", **options).save(
        str(saved), create_model_card=False
    )
    return saved, SentenceTransformer(str(saved), device="cpu")


def save_tiny_reranker(folder, family="bert", tokenizer=None):
    kind = transformers.AutoModelForSequenceClassification
    return save_tiny_network(folder, family, kind, tokenizer, num_labels=1)


@contextlib.asynccontextmanager
async def started_engine(**settings):
    engine = Engine(Settings(**settings))
    await engine.start()
    try:
        yield engine
    finally:
        await engine.stop()


def add_adapter(reference, folder, *, seed=0):
    """Give a sentence-transformers model a LoRA with moved weights, and save it as users do."""
    import peft

    torch.manual_seed(seed)
    reference.add_adapter(peft.LoraConfig(r=4, target_modules=["query", "value", "dense"]))
    for name, parameter in reference.named_parameters():
        if "lora_" in name:
            parameter.data += torch.randn_like(parameter) * 0.05
    reference.eval().save(str(folder), create_model_card=False)
    return folder


def embed(server, input, **fields):
    reply = server.post("/v1/embeddings", {"input": input, **fields})
    assert reply.status_code == 200, reply.text
    return np.array([entry["embedding"] for entry in reply.json()["data"]])


def scores(server, query, documents, **fields):
    """In the order of the documents."""
    reply = server.post("/v1/rerank", {"query": query, "documents": documents, **fields})
    assert reply.status_code == 200, reply.text
    results = sorted(reply.json()["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])


def refusal(server, route, body, status=400, **options):
    reply = server.post(route, body, **options)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def assert_same_vectors(actual, expected):
    lengths = [np.linalg.norm(vectors, axis=-1) for vectors in (actual, expected)]
    assert actual.shape == expected.shape
    assert ((actual * expected).sum(axis=-1) / lengths[0] / lengths[1]).min() > 0.9999
    np.testing.assert_allclose(*lengths, rtol=0.01)
