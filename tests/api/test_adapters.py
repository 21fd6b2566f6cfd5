"""The routes that list and change adapters."""

import httpx
import pytest
import torch

from tests.conftest import ADMIN_KEY
from tests.support.adapters import KEY, lora_tensors, truncate, write_adapter

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture
def http(fake):
    with httpx.Client(base_url=f"{fake.url}/v1/adapters", headers=ADMIN, timeout=60) as client:
        yield client
        for entry in listed(fake):
            client.delete(entry["name"])


def listed(fake):
    return httpx.get(f"{fake.url}/v1/adapters").json()["data"]


@pytest.mark.parametrize("name", ["formal", "客服 v1.2"])
def test_an_adapter_is_added_listed_used_and_removed(fake, http, tmp_path, name):
    entry = http.put(name, json={"source": str(write_adapter(tmp_path))}).json()
    assert entry.items() >= {"name": name, "rank": 2, "loaded": True, "persistent": False}.items()
    assert entry in listed(fake)
    assert fake.stream(prompt="Hi", adapter=name)[0]["adapter"] == name
    assert fake.runner.jobs[0].adapter == entry["digest"]
    assert http.delete(name).status_code == 204
    assert entry not in listed(fake)
    assert http.delete(name).status_code == 404
    assert fake.post("/v1/stream", {"prompt": "Hi", "adapter": name}).status_code == 404


def test_changes_need_the_admin_key(fake, tmp_path):
    url = f"{fake.url}/v1/adapters/x"
    assert httpx.put(url, json={"source": str(write_adapter(tmp_path))}).status_code == 401
    assert httpx.delete(url).status_code == 401


def test_a_failed_put_names_the_cause_and_leaves_what_was_there(fake, http, tmp_path):
    entry = http.put("x", json={"source": str(write_adapter(tmp_path / "good"))}).json()
    truncate(write_adapter(tmp_path / "cut") / "adapter_model.safetensors")
    (write_adapter(tmp_path / "bare") / "adapter_config.json").unlink()
    write_adapter(tmp_path / "nan", tensors={k: v * torch.nan for k, v in lora_tensors().items()})
    write_adapter(tmp_path / "other", peft_type="PREFIX_TUNING")
    (write_adapter(tmp_path / "template") / "chat_template.jinja").write_text("{% if")
    causes = {
        "cut": "truncated",
        "bare": "no adapter_config.json",
        "nan": "NaN",
        "other": "PREFIX_TUNING",
        "template": "chat template",
        "absent": "neither a folder on the server nor a hub id",
    }
    for folder, cause in causes.items():
        reply = http.put("x", json={"source": str(tmp_path / folder)})
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (
            400,
            "invalid_adapter",
            "source",
        )
        assert cause in error["message"]
        assert str(tmp_path) not in reply.text
    fake.stream(prompt="Hi", adapter="x")
    assert fake.runner.jobs[0].adapter == entry["digest"]


@pytest.mark.parametrize("body", [{}, {"source": 3}, {"source": " "}, {"source": "/", "rank": 8}])
def test_a_bad_body_is_refused(http, body):
    reply = http.put("x", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (
        400,
        [*body, "source"][len(body) - 1],
    )


def test_a_bad_name_is_refused(fake, http, tmp_path):
    for name in ["a/b", "..%2Fx", ".x", "x" * 129, "a%00b", fake.engine.model_name]:
        reply = http.put(name, json={"source": str(write_adapter(tmp_path))})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "name")


def test_only_plain_adapters_can_be_blended(fake, http, tmp_path):
    dora = lora_tensors() | {f"{KEY}.lora_magnitude_vector": torch.ones(16)}
    http.put("plain", json={"source": str(write_adapter(tmp_path / "plain"))})
    http.put("dora", json={"source": str(write_adapter(tmp_path, tensors=dora, use_dora=True))})
    reply = fake.post("/v1/stream", {"prompt": "Hi", "adapter": {"plain": 0.5, "dora": 0.5}})
    assert reply.status_code == 400
    assert "'dora' has DoRA" in reply.json()["error"]["message"]
