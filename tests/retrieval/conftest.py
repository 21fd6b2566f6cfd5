import pytest

from tests.retrieval.kit import MARCO, MINILM, hub_model
from tests.support.fake import serve_fake


@pytest.fixture(scope="package")
def service():
    """The real embedding and rerank models, by their hub ids, beside a scripted language model."""
    with serve_fake(embedding_model=MINILM, rerank_model=MARCO, max_inputs=300) as server:
        yield server


@pytest.fixture(scope="package")
def embedder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(hub_model(MINILM)), device="cpu")


@pytest.fixture(scope="package")
def reranker():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(hub_model(MARCO)), device="cpu")
