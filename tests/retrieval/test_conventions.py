"""Prompts and templates from a model's own files, against sentence-transformers on tiny models."""

import json

import numpy as np
import pytest
import transformers

from tests.retrieval.kit import (
    LONG_TEXT,
    QUERY,
    TEXTS,
    assert_same_vectors,
    save_tiny_embedder,
    save_tiny_network,
    save_tiny_reranker,
    started_engine,
)
from tests.support.models import hub_folder
from tokenline.errors import BadRequestError
from tokenline.pooling_request import PoolingRequest

PROMPTS = {"query": "Find what answers: ", "document": "passage: ", "topic": "Topic of "}
PAIR_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>"
    "{% endfor %}<|im_start|>verdict\n"
)


async def embed(engine, texts, **fields):
    request = PoolingRequest(id="a", task="embed", inputs=texts, **fields)
    return (await engine.pooling.run(request)).outputs


async def score(engine, texts, **fields):
    request = PoolingRequest(id="a", task="rerank", query=QUERY, inputs=texts, **fields)
    return (await engine.pooling.run(request)).outputs[:, 0]


def decoder_tokenizer(chat_template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder(), padding_side="left")
    tokenizer.chat_template = chat_template
    return tokenizer


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_each_way_to_choose_a_prompt(tmp_path, include_prompt):
    folder, reference = save_tiny_embedder(
        save_tiny_network(tmp_path / "tiny"),
        pooling={"include_prompt": include_prompt},
        dense=16,
        prompts=PROMPTS,
        default_prompt_name="topic",
    )
    async with started_engine(model=str(folder)) as engine:
        for fields, expected in [
            ({}, reference.encode(TEXTS)),
            ({"prompt_name": "query"}, reference.encode(TEXTS, prompt_name="query")),
            ({"input_type": "search_query"}, reference.encode_query(TEXTS)),
            ({"input_type": "passage"}, reference.encode_document(TEXTS)),
            ({"instruction": "Sum up: "}, reference.encode(TEXTS, prompt="Sum up: ")),
            ({"instruction": ""}, reference.encode(TEXTS, prompt="")),
        ]:
            assert_same_vectors(await embed(engine, TEXTS, **fields), expected)
        cut = await embed(engine, [LONG_TEXT], truncate_tokens=-1)
        assert_same_vectors(cut, reference.encode([LONG_TEXT]))


async def test_a_decoder_with_last_token_pooling_and_files_of_an_older_release(tmp_path):
    """As Qwen3-Embedding is published: its tokenizer has a chat template, which is not used."""
    from sentence_transformers import SentenceTransformer

    folder = save_tiny_network(tmp_path, "qwen3", tokenizer=decoder_tokenizer(PAIR_TEMPLATE))
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": 24,
            "pooling_mode_mean_tokens": False,
            "pooling_mode_lasttoken": True,
        },
        "config_sentence_transformers.json": {"prompts": PROMPTS},
        "sentence_bert_config.json": {"max_seq_length": 200, "do_lower_case": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    texts = [*TEXTS, LONG_TEXT]
    expected = SentenceTransformer(str(folder), device="cpu").encode_query(texts)
    for name, content in files.items():  # and as Notepad would save them
        (folder / name).write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")

    async with started_engine(model=str(folder)) as engine:
        vectors = await embed(engine, texts, input_type="query", truncate_tokens=-1)
    assert_same_vectors(vectors, expected)


async def test_an_embedder_that_reads_through_its_chat_template(tmp_path):
    network = save_tiny_network(
        tmp_path / "tiny", "qwen3", tokenizer=decoder_tokenizer(PAIR_TEMPLATE)
    )
    folder, reference = save_tiny_embedder(
        network, pooling={"pooling_mode": "lasttoken"}, prompts=PROMPTS
    )
    async with started_engine(model=str(folder)) as engine:
        assert_same_vectors(await embed(engine, TEXTS[:2]), reference.encode(TEXTS[:2]))
        vectors = await embed(engine, TEXTS[:2], input_type="query")
        assert_same_vectors(vectors, reference.encode_query(TEXTS[:2]))
        with pytest.raises(BadRequestError, match="mostly filler"):
            await embed(engine, TEXTS[:2], instruction=" " * 5000)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
async def test_a_reranker_has_its_prompt_its_template_and_a_sigmoid(tmp_path, family):
    from sentence_transformers import CrossEncoder

    tokenizer = decoder_tokenizer(PAIR_TEMPLATE) if family == "qwen3" else None
    network = save_tiny_reranker(tmp_path / "tiny", family, tokenizer)
    reference = CrossEncoder(str(network), prompts=PROMPTS, default_prompt_name="query")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    texts = [*TEXTS, LONG_TEXT]

    async with started_engine(model=str(tmp_path / "saved")) as engine:
        scores = await score(engine, texts, truncate_tokens=-1)
    expected = reference.predict([(QUERY, text) for text in texts])
    np.testing.assert_allclose(scores, expected, atol=1e-4)
