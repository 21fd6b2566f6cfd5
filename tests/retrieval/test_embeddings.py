"""`/v1/embeddings` on all-MiniLM-L6-v2, against sentence-transformers."""

import httpx
import numpy as np
import openai
import pytest

from tests.retrieval.kit import (
    LONG_TEXT,
    MARCO,
    MINILM,
    QUERY,
    TEXTS,
    assert_same_vectors,
    embed,
    refusal,
)
from tests.support.models import SMOL

ROUTE = "/v1/embeddings"


@pytest.fixture(scope="module")
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def vectors_of(reply):
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_openai_client_gets_the_vectors_of_sentence_transformers(client, embedder, options):
    reply = client.embeddings.create(model=MINILM, input=TEXTS, **options)

    assert_same_vectors(vectors_of(reply), embedder.encode(TEXTS))
    num_tokens = sum(map(len, embedder.tokenizer(TEXTS)["input_ids"]))
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (num_tokens, num_tokens)
    assert reply.model == MINILM


def test_an_input_is_a_text_or_its_ids_alone_or_in_a_list(client, embedder):
    ids = embedder.tokenizer.encode(QUERY)
    for given, count in [(QUERY, 1), (ids, 1), ([ids, ids], 2)]:
        reply = client.embeddings.create(model=MINILM, input=given)
        assert_same_vectors(vectors_of(reply), embedder.encode([QUERY] * count))


def test_fewer_dimensions_still_have_length_one(client, embedder):
    reply = client.embeddings.create(model=MINILM, input=TEXTS, dimensions=64)
    expected = embedder.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    assert_same_vectors(vectors_of(reply), expected)


def test_a_request_of_several_slices_and_chunks_keeps_its_order(service, embedder):
    texts = [f"The tide turns at {i} past noon." for i in range(300)]
    vectors = embed(service, texts)
    assert len(vectors) == 300
    assert_same_vectors(vectors[::23], embedder.encode(texts[::23]))


def test_a_long_input_is_refused_by_its_place(client):
    with pytest.raises(openai.BadRequestError, match="256 tokens") as refused:
        client.embeddings.create(model=MINILM, input=["short", LONG_TEXT])
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input[1]")


def test_the_limit_counts_special_tokens(service):
    for given in (lambda n: "sea " * (n - 2), lambda n: [2712] * n):
        assert service.post(ROUTE, {"input": given(256)}).json()["usage"]["prompt_tokens"] == 256
        assert refusal(service, ROUTE, {"input": given(257)})["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "length", "side"),
    [
        ({"truncate": True}, 256, "right"),
        ({"truncate": "START"}, 256, "left"),
        ({"truncation": True}, 256, "right"),
        ({"truncate_prompt_tokens": -1}, 256, "right"),
        ({"truncate_prompt_tokens": 9}, 9, "right"),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, 9, "left"),
    ],
)
def test_truncation_keeps_what_the_tokenizer_would(
    service, embedder, monkeypatch, fields, length, side
):
    monkeypatch.setattr(embedder.tokenizer, "truncation_side", side)
    monkeypatch.setattr(embedder, "max_seq_length", length)
    assert_same_vectors(embed(service, [LONG_TEXT], **fields), embedder.encode([LONG_TEXT]))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "at least one"),
        ({"input": [[]]}, "input[0]", "empty"),
        ({"input": ["a", 5]}, "input", "a list of strings"),
        ({"input": [[5], [30522]]}, "input[1]", "0 to 30521"),
        ({"input": [-1]}, "input[0]", "0 to 30521"),
        ({"input": ["a"] * 301}, "input", "TOKENLINE_MAX_INPUTS"),
        ({"input": [5], "instruction": "a"}, None, "not ids"),
        ({"dimensions": 385}, "dimensions", "384"),
        ({"dimensions": 0}, "dimensions", "1"),
        ({"dimension": 8}, "dimension", "did you mean dimensions"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"normalize": False}, "normalize", "not supported"),
        ({"prompt_name": "poem"}, "prompt_name", "query, document"),
        ({"prompt_name": "query", "input_type": "query"}, None, "only one"),
        ({"instruction": LONG_TEXT}, "instruction", "leaves none"),
        ({"instruction": "query:" + " " * 5000}, None, "mostly filler"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "adds 2"),
        ({"model": SMOL}, "model", "is the language model"),
        ({"model": MARCO}, "model", "POST /v1/rerank"),
    ],
)
def test_a_bad_request_names_its_cause(service, fields, param, words):
    error = refusal(service, ROUTE, {"input": "a"} | fields)
    assert error["param"] == param
    assert words in error["message"]


def test_half_a_surrogate_pair_is_the_clients_error(service):
    reply = httpx.post(service.url + ROUTE, content=rb'{"input": "a \ud83c"}')
    assert reply.status_code == 400


def test_an_unknown_model_is_told_the_right_name(client):
    with pytest.raises(openai.NotFoundError, match=MINILM):
        client.embeddings.create(model="text-embedding-3-small", input="a")


def test_the_list_of_models_gives_each_ones_task(service, client):
    listed = [(model.id, model.task, model.max_model_len) for model in client.models.list()]
    assert listed == [(SMOL, "generate", 2048), (MINILM, "embed", 256), (MARCO, "rerank", 512)]
    assert client.models.retrieve(MARCO).task == "rerank"
    anthropic = httpx.get(f"{service.url}/v1/models", headers={"anthropic-version": "2023-06-01"})
    assert [model["id"] for model in anthropic.json()["data"]] == [SMOL]


def test_chat_goes_on_beside_it_and_does_not_take_its_name(service):
    service.says("Hello")
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert "Hello" in service.post("/v1/chat/completions", chat).text
    assert (
        refusal(service, "/v1/chat/completions", chat | {"model": MINILM})["code"] == "wrong_task"
    )


def test_tokenize_uses_the_named_models_tokenizer(service, embedder):
    counted = service.post("/tokenize", {"model": MINILM, "prompt": LONG_TEXT}).json()
    assert counted["tokens"] == embedder.tokenizer.encode(LONG_TEXT, verbose=False)
    assert counted["max_model_len"] == 256
    ids = counted["tokens"][:5]
    decoded = service.post("/detokenize", {"model": MINILM, "tokens": ids}).json()
    assert decoded["prompt"] == embedder.tokenizer.decode(ids)
