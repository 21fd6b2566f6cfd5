"""Which models the settings give, what is fetched of them, and a service that only embeds."""

import httpx
import pytest

from tests.retrieval.kit import MARCO, MINILM, hub_model, started_engine
from tests.support.fake import serve_fake
from tests.support.hub import serve_hub
from tests.support.models import hub_folder
from tokenline.callers import ANYONE
from tokenline.catalog import Catalog
from tokenline.errors import StartupError
from tokenline.hub import model_files
from tokenline.settings import Settings

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"embedding_model": MARCO}, "EMBEDDING_MODEL=.* name it in TOKENLINE_RERANK_MODEL"),
        ({"rerank_model": MINILM}, "RERANK_MODEL=.* name it in TOKENLINE_EMBEDDING_MODEL"),
        ({"rerank_model": "./nowhere"}, "RERANK_MODEL='./nowhere' is not a folder"),
        ({"model": MINILM, "embedding_model": MINILM}, "TOKENLINE_MODEL is the embedding model"),
        ({"model": MARCO, "draft_model": "a"}, "TOKENLINE_MODEL is the rerank model"),
        ({"model": MINILM, "quantization": "int8"}, "TOKENLINE_QUANTIZATION is set"),
        ({"rerank_model": MARCO, "rerank_model_name": "a", "served_model_name": "a"}, "both named"),
        ({"rerank_model": MARCO, "rerank_model_name": "a", "adapters": "a=b"}, "ADAPTERS: 'a'"),
    ],
)
def test_settings_that_cannot_work_are_named(settings, words):
    folders = {name: str(hub_model(name)) for name in (MINILM, MARCO)}
    settings = {name: folders.get(value, value) for name, value in settings.items()}
    with pytest.raises(StartupError, match=words):
        Catalog(Settings(**{"model": str(hub_folder())} | settings))


async def test_a_model_that_cannot_score_is_refused_under_its_variable():
    folder = str(hub_folder())
    with pytest.raises(StartupError, match=r"TOKENLINE_RERANK_MODEL .* language model"):
        async with started_engine(model=folder, rerank_model=folder, rerank_model_name="a"):
            pass


def test_the_files_of_its_modules_are_fetched_and_stored_and_no_others(tmp_path):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Other": "../out"}
    own = {
        "config.json": {},
        "model.safetensors": b"1",
        "modules.json": [{"type": f"models.{kind}", "path": path} for kind, path in paths.items()],
        "1_Pooling/config.json": {},
        "2_Dense/config.json": {},
        "2_Dense/model.safetensors": b"2",
    }
    others = dict.fromkeys(["2_Dense/pytorch_model.bin", "onnx/config.json", "a-Q8_0.gguf"], b"3")
    chat = str(hub_folder())
    with serve_hub(tmp_path) as hub:
        hub.push("team/embedder", own | others)
        catalog = Catalog(Settings(model=chat, embedding_model="team/embedder"))
        with pytest.raises(StartupError, match="it is a GGUF"):
            Catalog(Settings(model=chat, embedding_model="team/embedder:Q8_0"))
    assert hub.fetched == own.keys() == set(model_files(catalog.models["embed"].folder))


def test_a_service_with_no_such_model_names_the_setting(fake):
    error = fake.post("/v1/embeddings", {"input": "a"}).json()["error"]
    assert error["code"] == "wrong_task"
    assert "TOKENLINE_EMBEDDING_MODEL" in error["message"]


def test_an_embedding_model_may_be_the_only_one():
    settings = {"served_model_aliases": "small", "max_model_len": 16}
    with serve_fake(model=MINILM, served_model_name=None, **settings) as server:
        reply = server.post("/v1/embeddings", {"model": "small", "input": "a"})
        assert len(reply.json()["data"][0]["embedding"]) == 384
        assert server.post("/tokenize", {"prompt": "a"}).json()["count"] == 3
        listed = httpx.get(f"{server.url}/v1/models").json()["data"]
        assert [(each["id"], each["task"], each["max_model_len"]) for each in listed] == [
            (MINILM, "embed", 16),
            ("small", "embed", 16),
        ]
        assert httpx.get(f"{server.url}/health").status_code == 200
        assert 'inputs_total{task="embed"} 1.0' in server.engine.render_metrics(ANYONE)
        for route, body in {
            "/v1/stream": CHAT,
            "/v1/chat/completions": CHAT | {"stream": True},
            "/v1/completions": {"prompt": "a"},
            "/v1/responses": {"input": "a"},
            "/v1/messages": CHAT | {"max_tokens": 1},
            "/v1/messages/count_tokens": CHAT,
            "/v1/helpers/messages": CHAT,
            "/v1/generate": {"prompt": "a"},
            "/v1/metadata": {},
            "/generate": {"prompt": "a"},
            "/tokenize": {"model": "other", "prompt": "a"},
        }.items():
            reply = server.post(route, body)
            assert reply.status_code == 400, route
            assert "no language model" in reply.text and "POST /v1/embeddings" in reply.text
