"""All three models and an adapter for each, under `bentoml serve` on either back end."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.retrieval.kit import (
    MARCO,
    MINILM,
    QUERY,
    TEXTS,
    add_adapter,
    assert_same_vectors,
    embed,
    hub_model,
    refusal,
    scores,
)
from tests.support.adapters import tar_of
from tests.support.models import SMOL
from tests.support.server import joined, serve

pytestmark = pytest.mark.slow
GREEDY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 12}
PAIRS = [(QUERY, text) for text in TEXTS]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """For each fine-tuned model, its adapter's folder and what sentence-transformers gives."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    root = tmp_path_factory.mktemp("tuned")
    embedder = SentenceTransformer(str(hub_model(MINILM)), device="cpu")
    reranker = CrossEncoder(str(hub_model(MARCO)), device="cpu")
    return {
        "embed": (add_adapter(embedder, root / "embed"), embedder.encode(TEXTS)),
        "rerank": (add_adapter(reranker, root / "rerank"), reranker.predict(PAIRS)),
    }


@pytest.fixture(scope="module")
def served(backend, tuned, smol_adapters):
    with serve(
        backend=backend,
        max_model_len=256,
        kv_cache_bytes="128MiB",
        max_lora_rank=8,
        embedding_model=MINILM,
        rerank_model=MARCO,
        rerank_model_name="judge",
        adapters=f"voice={smol_adapters['first']},search={tuned['embed'][0]}",
        admin_key="admin",
    ) as server:
        yield server


def push(served, name, folder):
    headers = {"X-API-Key": "admin", "Content-Type": "application/x-tar"}
    url = f"{served.url}/v1/adapters/{name}"
    return httpx.put(url, content=tar_of(folder), headers=headers, timeout=300)


def test_each_model_answers_while_the_others_work(served, embedder, reranker):
    alone = joined(served.stream(**GREEDY))
    with ThreadPoolExecutor() as threads:
        vectors = threads.submit(embed, served, TEXTS * 8, model=MINILM)
        ranked = threads.submit(scores, served, QUERY, TEXTS, model="judge")
        assert joined(served.stream(**GREEDY)) == alone
    assert_same_vectors(vectors.result(), np.tile(embedder.encode(TEXTS), (8, 1)))
    np.testing.assert_allclose(ranked.result(), reranker.predict(PAIRS), atol=2e-3)
    assert served.metric("tokenline_pooled_inputs_total") == 9 * len(TEXTS)


def test_each_adapter_goes_to_the_model_that_it_fits(served, tuned, embedder):
    pushed = push(served, "strict", tuned["rerank"][0])
    assert pushed.is_success, pushed.text

    assert_same_vectors(embed(served, TEXTS, model="search"), tuned["embed"][1])
    assert_same_vectors(embed(served, TEXTS), embedder.encode(TEXTS))
    assert (tuned["embed"][1] * embedder.encode(TEXTS)).sum(axis=1).max() < 0.999
    ranked = scores(served, QUERY, TEXTS, model="strict")
    np.testing.assert_allclose(ranked, tuned["rerank"][1], atol=2e-3)
    assert joined(served.stream(adapter="voice", **GREEDY))

    listed = httpx.get(f"{served.url}/v1/models").json()["data"]
    assert [(each["id"], each["task"], each["parent"]) for each in listed] == [
        (SMOL, "generate", None),
        (MINILM, "embed", None),
        ("judge", "rerank", None),
        ("search", "embed", MINILM),
        ("strict", "rerank", "judge"),
        ("voice", "generate", SMOL),
    ]


def test_an_adapter_of_another_model_is_refused(served, tuned):
    for route, body, owner in [
        ("/v1/embeddings", {"model": "voice", "input": "a"}, "language model"),
        ("/v1/completions", {"model": "search", "prompt": "a"}, "embedding model"),
    ]:
        assert f"is for the {owner}" in refusal(served, route, body)["message"]
    assert push(served, "judge", tuned["rerank"][0]).status_code == 400
