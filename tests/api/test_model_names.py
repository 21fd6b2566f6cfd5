"""Aliases, adapters and their versions as `model`, in every dialect and listing."""

import hashlib

import anthropic
import httpx
import pytest

from tests.conftest import ADMIN_KEY
from tests.support.fake import serve_fake
from tests.support.messages import validated
from tests.support.models import SMOL
from tests.support.sdk import anthropic_sdk, sdk

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
BODIES = {
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/generate": {"prompt": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1234]},
}
NAMES = [SMOL, "claude-haiku", "gpt/mini", "pirate"]
each_route = pytest.mark.parametrize("path", BODIES)


@each_route
def test_an_alias_is_the_base_model_and_an_adapter_is_not(thinker, path):
    for name in NAMES:
        assert thinker.post(path, BODIES[path] | {"model": name}).status_code == 200
    uses_adapter = [job.adapter is not None for job in thinker.runner.jobs]
    assert uses_adapter == ([] if "token" in path else [False, False, False, True])


def test_openais_sdk_reads_the_listing(thinker):
    models = sdk(thinker).models
    assert [(m.id, m.parent) for m in models.list()] == [
        *zip(NAMES, [None] * 3 + [SMOL], strict=True)
    ]
    assert [models.retrieve(name).id for name in NAMES] == NAMES


def test_anthropics_sdk_reads_the_listing_in_pages(thinker):
    models = anthropic_sdk(thinker).models
    assert [model.id for model in models.list(limit=3)] == NAMES
    assert [model.id for model in models.list(limit=1, before_id="pirate")] == NAMES[2::-1]
    entry = validated(anthropic.types.ModelInfo, models.retrieve("gpt/mini").to_json())
    assert (entry.id, entry.max_input_tokens) == ("gpt/mini", 2048)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        models.retrieve("missing")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, adapter_folder):
    """The tenant with the key `key` may use `acme-bot`, and not `rival-bot`."""
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    digest = hashlib.sha256(b"key").hexdigest()
    keys.write_text(f'[tenants.acme]\nkey_sha256 = "{digest}"\nadapters = ["acme-*"]\n')
    with serve_fake(keys_file=keys, admin_key=ADMIN_KEY) as server:
        for name in ("acme-bot", "rival-bot"):
            httpx.put(
                f"{server.url}/v1/adapters/{name}",
                json={"source": str(adapter_folder)},
                headers={"x-api-key": ADMIN_KEY},
                timeout=60,
            ).raise_for_status()
        with httpx.Client(base_url=server.url, headers={"x-api-key": "key"}, timeout=60) as tenant:
            yield tenant


def assert_sees_only_its_own(ask):
    assert [ask(name).status_code for name in ("acme-bot", "acme-bot@1")] == [200, 200]
    assert ask("acme-bot@2").status_code == 404
    for version in ("", "@1"):
        hidden, absent = ask(f"rival-bot{version}"), ask(f"rival-bat{version}")
        assert (hidden.status_code, hidden.text) == (404, absent.text.replace("-bat", "-bot"))


@each_route
def test_to_a_tenant_anothers_adapter_is_like_none(shared, path):
    assert_sees_only_its_own(lambda name: shared.post(path, json=BODIES[path] | {"model": name}))


def test_the_same_holds_in_openllms_dialect(shared):
    body = {"prompt": "Hi"}
    assert_sees_only_its_own(lambda n: shared.post("/v1/generate", json=body | {"adapter_name": n}))


@pytest.mark.parametrize("headers", [{}, {"anthropic-version": "2023-06-01"}])
def test_a_tenants_listing_has_only_its_own_adapters(shared, headers):
    listed = shared.get("/v1/models", headers=headers).json()["data"]
    assert [model["id"] for model in listed] == [SMOL, "acme-bot"]
    assert_sees_only_its_own(lambda name: shared.get(f"/v1/models/{name}", headers=headers))
