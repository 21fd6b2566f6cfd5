"""A bento that holds an embedding model and a rerank model."""

import shutil

import httpx
import numpy as np
import pytest

from tests.retrieval import kit
from tests.shipping.support import BENTOML, TOKENLINE, run, serving
from tokenline.hosting import bento
from tokenline.settings import read_settings

pytestmark = pytest.mark.shipping


def test_all_three_models_are_served_with_no_network(voiced, home, tmp_path):
    from sentence_transformers import CrossEncoder

    # Its Dense module has weights in a subfolder.
    folder, embedder = kit.save_tiny_embedder(kit.save_tiny_network(tmp_path / "tiny"), dense=16)
    vectors = embedder.encode(kit.TEXTS)
    reranker = CrossEncoder(str(kit.hub_model(kit.MARCO)), device="cpu")
    flags = ["--embedding-model", folder, "--embedding-model-name=small"]
    tag = run(*TOKENLINE, "build", *voiced.arguments, *flags, "--rerank-model", kit.MARCO, env=home)
    shutil.rmtree(folder)

    env = home | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    with serving(*BENTOML, "serve", tag, env=env, cwd=tmp_path) as server:
        listed = httpx.get(f"{server.url}/v1/models", timeout=60).json()["data"]
        assert [each["id"] for each in listed] == [str(voiced.model), "small", kit.MARCO, "voice"]
        kit.assert_same_vectors(kit.embed(server, kit.TEXTS), vectors)
        expected = reranker.predict([(kit.QUERY, text) for text in kit.TEXTS])
        np.testing.assert_allclose(kit.scores(server, kit.QUERY, kit.TEXTS), expected, atol=2e-3)
        voiced.assert_served_by(server)


@pytest.mark.parametrize(
    ("variables", "source", "name"),
    [
        ({}, "/store/e:1", "team/e"),
        ({"TOKENLINE_MODEL": "other"}, "/store/e:1", "team/e"),
        ({"TOKENLINE_EMBEDDING_MODEL_NAME": "small"}, "/store/e:1", "small"),
        ({"TOKENLINE_EMBEDDING_MODEL": "other"}, "other", None),
        ({"TOKENLINE_EMBEDDING_MODEL": ""}, None, "team/e"),
    ],
)
def test_variables_replace_rename_or_drop_a_stored_model(monkeypatch, variables, source, name):
    stored = {"embed": {"name": "team/e", "tag": "e:1"}}
    arguments = bento.Arguments(model_tag="m:1", pooling_models=stored)
    monkeypatch.setattr("bentoml.use_arguments", lambda _: arguments)
    monkeypatch.setattr(bento, "_folder", "/store/{}".format)
    monkeypatch.setattr("os.environ", dict(variables))
    bento.export_defaults()
    settings = read_settings()
    assert (settings.embedding_model, settings.embedding_model_name) == (source, name)
