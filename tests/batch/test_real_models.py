"""Embeddings, rerank and images, on real models that the command loads itself."""

import json

import numpy as np
import openai
import PIL.Image
import PIL.ImageDraw
import pytest

from tests.batch.kit import request
from tests.retrieval.kit import MARCO, MINILM, QUERY, TEXTS, assert_same_vectors, hub_model
from tests.support import pictures
from tests.support.models import hub_folder

pytestmark = pytest.mark.slow


def test_embeddings_and_rerank_equal_sentence_transformers(files):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    files.write(
        request("embed", "/v1/embeddings", model=MINILM, input=TEXTS),
        request("v1", "/v1/rerank", query=QUERY, documents=TEXTS),
        request("v2", "/v2/rerank", query=QUERY, documents=TEXTS),
        request("completion"),
    )
    assert "4 of 4 lines done, 1 with" in files.run("--model", MINILM, "--rerank-model", MARCO)
    bodies = files.bodies()
    reply = openai.types.CreateEmbeddingResponse.model_validate(bodies["embed"])
    expected = SentenceTransformer(str(hub_model(MINILM)), device="cpu").encode(TEXTS)
    assert_same_vectors(np.array([entry.embedding for entry in reply.data]), expected)
    ranking = CrossEncoder(str(hub_model(MARCO)), device="cpu").rank(QUERY, TEXTS)
    for version in ("v1", "v2"):
        order = [result["index"] for result in bodies[version]["results"]]
        assert order == [entry["corpus_id"] for entry in ranking]
    assert bodies["completion"]["error"]["code"] == "wrong_task"


def one_tile_smolvlm(folder):
    """SmolVLM, set not to cut an image into tiles, which would each take seconds."""
    folder.mkdir()
    for file in hub_folder(pictures.SMOL_VLM).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


def sign(word):
    picture = PIL.Image.new("RGB", (400, 400), "white")
    PIL.ImageDraw.Draw(picture).text((200, 200), word, "black", anchor="mm", font_size=90)
    return pictures.saved(picture)


def test_each_line_is_answered_from_its_own_image(files, tmp_path):
    def line(custom_id, url, image_part):
        messages = pictures.from_user(image_part, pictures.text_part("What word is written here?"))
        return request(custom_id, url, messages=messages, temperature=0, max_tokens=10)

    files.write(
        line("chat", "/v1/chat/completions", pictures.chat_part(sign("HELLO"))),
        line("message", "/v1/messages", pictures.messages_block(sign("TIGER"))),
        line("cut", "/v1/stream", pictures.chat_part(sign("HELLO")[:200])),
    )
    model = one_tile_smolvlm(tmp_path / "model")
    assert "3 of 3 lines done, 1 with errors" in files.run("--model", str(model))
    bodies = files.bodies()
    assert "HELLO" in bodies["chat"]["choices"][0]["message"]["content"].upper()
    assert "TIGER" in bodies["message"]["content"][0]["text"].upper()
    assert bodies["cut"]["error"]["type"] == "invalid_request_error"
