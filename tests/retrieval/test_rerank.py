"""The rerank routes on ms-marco-MiniLM-L6-v2, against sentence-transformers' CrossEncoder."""

import httpx
import numpy as np
import pytest

from tests.retrieval.kit import LONG_TEXT, MARCO, MINILM, QUERY, TEXTS, refusal, scores

ROUTE = "/v1/rerank"
BODY = {"query": QUERY, "documents": TEXTS}


def assert_same_scores(actual, reranker, query, documents):
    expected = reranker.predict([(query, document) for document in documents])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_scores_are_those_of_sentence_transformers(service, reranker):
    assert_same_scores(scores(service, QUERY, TEXTS, model=MARCO), reranker, QUERY, TEXTS)


@pytest.mark.parametrize(
    ("route", "has_documents"), [("/rerank", True), ("/v1/rerank", True), ("/v2/rerank", False)]
)
def test_the_best_come_first_with_their_documents_if_wanted(
    service, reranker, route, has_documents
):
    best = [each["corpus_id"] for each in reranker.rank(QUERY, TEXTS, top_k=2)]
    for asked, wanted in [(None, has_documents), (True, True), (False, False)]:
        body = BODY | {"top_n": 2, "return_documents": asked}
        results = service.post(route, body).json()["results"]
        assert [result["index"] for result in results] == best
        documents = [{"text": TEXTS[index]} if wanted else None for index in best]
        assert [result.get("document") for result in results] == documents


def test_usage_counts_the_query_once_for_each_document(service, reranker):
    pairs = reranker.tokenizer([QUERY] * len(TEXTS), TEXTS)["input_ids"]
    assert service.post(ROUTE, BODY).json()["usage"]["total_tokens"] == sum(map(len, pairs))


def test_a_document_may_be_an_object(service, reranker):
    documents = [{"title": "Tides", "text": TEXTS[1], "id": 7}]
    assert_same_scores(scores(service, QUERY, documents), reranker, QUERY, [TEXTS[1]])
    joined = scores(service, QUERY, documents, rank_fields=["title", "text"])
    assert_same_scores(joined, reranker, QUERY, [f"title: Tides\ntext: {TEXTS[1]}"])
    [result] = service.post(ROUTE, BODY | {"documents": documents}).json()["results"]
    assert result["document"] == documents[0]


def test_a_document_that_could_not_be_repeated_is_refused(service):
    content = b'{"query": "a", "documents": [{"text": "a", "sizes": [1e999]}]}'
    error = httpx.post(service.url + ROUTE, content=content).json()["error"]
    assert error["param"] == "documents[0]"


@pytest.mark.parametrize(
    ("query", "document"),
    [(QUERY, LONG_TEXT), (LONG_TEXT, QUERY), (LONG_TEXT, LONG_TEXT[:3000])],
    ids=["document", "query", "both"],
)
def test_a_long_pair_is_refused_or_cut_as_the_tokenizer_would(service, reranker, query, document):
    error = refusal(service, ROUTE, {"query": query, "documents": [document]})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[0]")
    cut = scores(service, query, [document], truncate=True)
    assert_same_scores(cut, reranker, query, [document])


def test_coheres_limit_on_a_documents_tokens_cuts_it(service, reranker):
    cut = scores(service, QUERY, [LONG_TEXT], max_tokens_per_doc=4)
    assert_same_scores(cut, reranker, QUERY, ["wave number 0 breaks"])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"documents": []}, "documents", "at least 1"),
        ({"documents": ["a", 5]}, "documents[1]", "a string or an object"),
        ({"documents": [{"body": "a"}]}, "documents[0]", "rank_fields"),
        ({"documents": ["a"] * 301}, "documents", "TOKENLINE_MAX_INPUTS"),
        ({"query": None}, "query", "is needed"),
        ({"top_n": -1}, "top_n", "0"),
        ({"max_chunks_per_doc": 4}, "max_chunks_per_doc", "not supported"),
        ({"model": MINILM}, "model", "POST /v1/embeddings"),
    ],
)
def test_a_bad_request_names_its_cause(service, fields, param, words):
    error = refusal(service, ROUTE, BODY | fields)
    assert error["param"] == param
    assert words in error["message"]
