"""Uploads, versions and traffic over HTTP, on a server that has no store."""

import itertools
import socket
from collections import Counter
from dataclasses import replace

import httpx
import pytest

from adapters.releases import Change, Release, Version
from tests.conftest import ADMIN_KEY
from tests.support.adapters import read_adapter, tar_of, write_adapter
from tests.support.fake import serve_fake
from tokenline.api.adapters import routes
from tokenline.keys import key_digest

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
TAR = {"Content-Type": "application/x-tar"}
_names = (f"bot{number}" for number in itertools.count())


@pytest.fixture
def http(fake):
    with httpx.Client(base_url=f"{fake.url}/v1/adapters", headers=ADMIN, timeout=60) as client:
        yield client
        for entry in client.get(f"{fake.url}/v1/adapters").json()["data"]:
            client.delete(entry["name"])


@pytest.fixture
def name():
    """A new one, as a name's numbers go on after it is removed."""
    return next(_names)


@pytest.fixture
def push(http, name, tmp_path):
    def send(seed, name=name, headers=None, **params):
        content = tar_of(write_adapter(tmp_path / str(seed), seed))
        return http.put(name, content=content, headers=TAR | (headers or {}), params=params)

    return send


def shares(http, name):
    return {one["version"]: one["traffic"] for one in http.get(f"{name}/versions").json()["data"]}


def version_of(fake, adapter, **fields):
    return fake.stream(prompt="Hi", adapter=adapter, **fields)[0].get("adapter_version")


def test_an_upload_is_the_next_version_and_replies_name_it(fake, http, push, name, tmp_path):
    entries = [push(seed).json() for seed in (1, 2)]
    for number, entry in enumerate(entries, 1):
        digest = read_adapter(tmp_path / str(number)).digest
        assert (entry["version"], entry["digest"], entry["persistent"]) == (number, digest, False)
        body = {"prompt": "Hi", "model": f"{name}@{number}"}
        assert fake.post("/v1/completions", body).headers["X-Adapter-Digest"] == digest
        assert fake.runner.jobs[-1].adapter == digest
    assert (version_of(fake, name), shares(http, name)) == (2, {1: 0, 2: 100})
    assert version_of(fake, {f"{name}@1": 0.5, name: 0.5}) is None
    for absent in ("3", "0", "02", "9" * 5000, ""):
        body = {"prompt": "Hi", "adapter": f"{name}@{absent}"}
        assert fake.post("/v1/stream", body).status_code in (400, 404)


def test_a_retried_push_makes_no_new_version_and_numbers_are_never_reused(http, push, name):
    assert [push(seed).json()["version"] for seed in (1, 1, 2, 1)] == [1, 1, 2, 3]
    http.delete(name)
    assert http.get(f"{name}/versions").status_code == 404
    assert push(1).json()["version"] == 4


def test_an_inactive_version_answers_only_by_its_number(fake, http, push, name):
    push(1, activate=False)
    reply = fake.post("/v1/stream", {"prompt": "Hi", "adapter": name})
    assert reply.status_code == 404 and f"{name}@1" in reply.text
    assert name not in http.get(f"{fake.url}/v1/models").text
    http.put(f"{name}/traffic", json={"1": 100})
    assert name in http.get(f"{fake.url}/v1/models").text
    assert push(2, activate=False).json()["traffic"] == {"1": 100}
    assert [version_of(fake, choice) for choice in (name, f"{name}@2")] == [1, 2]
    assert push(3, activate="perhaps").json()["error"]["param"] == "activate"


def test_a_user_stays_on_one_version_of_a_split(fake, http, push, name):
    push(1), push(2)
    http.put(f"{name}/traffic", json={"1": 50, "2": 50})
    seen = [{version_of(fake, name, user=user) for _ in range(3)} for user in "abcdefgh"]
    assert {frozenset(versions) for versions in seen} == {frozenset([1]), frozenset([2])}


def test_an_echo_is_decoded_by_the_version_that_answers(fake, http, push, name, monkeypatch):
    push(1), push(2)
    http.put(f"{name}/traffic", json={"1": 50, "2": 50})
    chosen, choose = [], Release.choose
    monkeypatch.setattr(Release, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    for user in [None, "a"] * 6:
        fake.post("/v1/completions", {"model": name, "prompt": [5], "echo": True, "user": user})
    assert len(chosen) == 24 and chosen[::2] == chosen[1::2]


def release_after(*splits):
    release = Release()
    for number in (1, 2, 3):
        release.apply(Change("x", "push", Version(number, "", 2)))
    for split in splits:
        release.apply(Change("x", "traffic", traffic=split))
    return release


def test_shares_are_kept_and_a_growing_canary_keeps_its_users():
    small, large = release_after({1: 90, 2: 10}), release_after({2: 50, 1: 50})
    users = [f"user {number}" for number in range(4000)]
    canary = [user for user in users if small.choose("x", user).number == 2]
    assert len(canary) == pytest.approx(400, abs=60)
    assert {large.choose("x", user).number for user in canary} == {2}
    counts = Counter(small.choose("x", None).number for _ in users)
    assert counts[2] == pytest.approx(400, abs=150)


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ([{1: 100}], None),
        ([{1: 100}, {1: 90, 2: 10}], 1),
        ([{1: 100}, {2: 100}, {1: 90, 2: 10}], 1),
        ([{1: 100}, {2: 100}, {3: 100}, {2: 100}], 1),
        ([{1: 100}, {2: 100}, {1: 100}, {3: 100}], 1),
        ([{1: 100}, {3: 100}, {2: 10, 3: 90}], 3),
        ([{2: 50, 3: 50}], 2),
    ],
)
def test_a_rollback_never_returns_to_what_was_rolled_back(splits, expected):
    assert release_after(*splits).rollback_number == expected


def test_bad_traffic_changes_nothing(http, push, name):
    push(1), push(2)
    for body, cause in [
        ({}, "add up to 100, not 0"),
        ({"1": 90, "2": 20}, "add up to 100, not 110"),
        ({"1": 110, "2": -10}, "must be 0 to 100"),
        ({"1": "100"}, "must be 0 to 100"),
        ({"1": True, "2": 99}, "must be 0 to 100"),
        ({"3": 100}, "has no version 3"),
        ({"latest": 100}, "'latest' is not a version"),
        ([100], "object"),
    ]:
        reply = http.put(f"{name}/traffic", json=body)
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert http.put("absent/traffic", json={"1": 100}).status_code == 404
    assert shares(http, name) == {1: 0, 2: 100}


def test_if_match_holds_only_for_the_state_that_was_seen(http, push, name):
    assert push(1, headers={"If-Match": "*"}).status_code == 412
    first = push(1, headers={"If-None-Match": "*"})
    assert http.get(f"{name}/versions").headers["ETag"] == first.headers["ETag"]
    second = push(2, headers={"If-Match": first.headers["ETag"]}).json()
    for stale in (first.headers["ETag"], first.json()["digest"], '"1"', ""):
        headers = {"If-Match": stale}
        assert push(3, headers=headers).json()["error"]["code"] == "precondition_failed"
        assert http.put(f"{name}/traffic", json={"1": 100}, headers=headers).status_code == 412
        assert http.delete(name, headers=headers).status_code == 412
    assert push(3, headers={"If-Match": f'"{second["digest"]}"'}).json()["version"] == 3


def test_a_name_that_holds_an_at_sign_is_that_name(fake, push, name):
    push(1), push(2)
    literal = push(3, name=f"{name}@1").json()["digest"]
    for choice in (f"{name}@1", f"{name}@1@1"):
        assert fake.stream(prompt="Hi", adapter=choice)[0]["adapter_digest"] == literal
    assert version_of(fake, f"{name}@2") == 2


def test_a_cut_oversize_or_stalled_upload_changes_nothing(
    fake, http, push, name, tmp_path, monkeypatch
):
    push(1)
    whole = tar_of(write_adapter(tmp_path / "new", seed=2))
    assert http.put(name, content=whole[:3000], headers=TAR).status_code == 400

    def send_part(declared_bytes):
        connection = socket.create_connection(("127.0.0.1", httpx.URL(fake.url).port), 60)
        headers = ADMIN | TAR | {"Host": "localhost", "Content-Length": declared_bytes}
        head = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
        connection.sendall(f"PUT /v1/adapters/{name} HTTP/1.1\r\n{head}\r\n".encode() + whole)
        return connection

    send_part(len(whole) + 1).close()
    monkeypatch.setattr(routes, "STALL_SECONDS", 0.05)
    for declared_bytes, status in [(len(whole) + 1, b" 400 "), (1 << 40, b" 413 ")]:
        with send_part(declared_bytes) as connection:
            assert status in connection.recv(20)
    monkeypatch.undo()
    limits = fake.engine.adapters._limits
    monkeypatch.setattr(fake.engine.adapters, "_limits", replace(limits, upload_bytes=5000))
    reply = http.put(name, content=iter([whole]), headers=TAR)  # with no declared length
    assert reply.status_code == 413 and "TOKENLINE_MAX_ADAPTER_UPLOAD_BYTES" in reply.text
    assert shares(http, name) == {1: 100}


def test_a_tar_without_its_content_type_is_told_which_to_send(http, name, tmp_path):
    reply = http.put(name, content=tar_of(write_adapter(tmp_path)))
    assert reply.status_code == 400 and "send Content-Type: application/x-tar" in reply.text
    assert "x-tar" not in http.put(f"{name}/traffic", content=b"[").text


def test_vllms_routes_load_replace_and_unload(fake, http, name, tmp_path):
    def call(verb, **fields):
        return http.post(f"{fake.url}/v1/{verb}_lora_adapter", json={"lora_name": name, **fields})

    path = str(write_adapter(tmp_path))
    reply = call("load", lora_path=path)
    assert reply.text == f"Success: LoRA adapter '{name}' added successfully."
    write_adapter(tmp_path, seed=1)
    reply = call("load", lora_path=path)
    assert reply.status_code == 400 and "has already been loaded" in reply.text
    assert call("load", lora_path=path, load_inplace=True).status_code == 200
    assert version_of(fake, name) == 2
    reply = call("load", lora_path=f"{path}/absent", load_inplace=True)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "lora_path")
    for verb in ("load", "unload"):
        body = {"lora_name": name, "lora_path": path}
        assert fake.post(f"/v1/{verb}_lora_adapter", body).status_code == 401
    assert [call("unload", lora_int_id=1).status_code for _ in range(2)] == [200, 404]


def test_a_tenant_uploads_its_own_adapters_and_learns_nothing_of_others(tmp_path):
    (tmp_path / "keys.toml").write_text(
        f'[tenants.acme]\nkey_sha256 = "{key_digest(b"acme-key")}"\n'
        'adapters = ["acme-*", "shared"]\nmay_push = ["acme-*"]\n'
    )
    folder = write_adapter(tmp_path / "weights")
    upload = {"content": tar_of(folder), "headers": TAR}
    with (
        serve_fake(admin_key=ADMIN_KEY, keys_file=tmp_path / "keys.toml") as server,
        httpx.Client(base_url=f"{server.url}/v1", headers={"X-API-Key": "acme-key"}) as http,
    ):

        def attempts(name):
            body = {"lora_name": name, "lora_path": str(folder)}
            replies = [
                http.get(f"adapters/{name}/versions"),
                http.post("stream", json={"prompt": "Hi", "adapter": f"{name}@1"}),
                http.put(f"adapters/{name}", **upload),
                http.put(f"adapters/{name}/traffic", json={"1": 100}),
                http.put(f"adapters/{name}", json={"source": str(folder)}),
                http.post("load_lora_adapter", json=body),
                http.post("unload_lora_adapter", json=body),
                http.delete(f"adapters/{name}"),
            ]
            return [(reply.status_code, reply.text) for reply in replies]

        absent = attempts("rival")
        for name in ("rival", "shared", "shared@rival", "acme-bot"):
            url = f"{server.url}/v1/adapters/{name}"
            httpx.put(url, json={"source": str(folder)}, headers=ADMIN).raise_for_status()
        assert attempts("rival") == absent and {status for status, _ in absent} == {404}
        assert {status for status, _ in attempts("shared@rival")} == {404}
        assert [one["name"] for one in http.get("adapters").json()["data"]] == [
            "acme-bot",
            "shared",
        ]
        assert [status for status, _ in attempts("shared")] == [200, 200, *[403] * 6]
        assert [status for status, _ in attempts("acme-bot")] == [*[200] * 4, 403, 403, 200, 404]
        (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
        reply = http.put("adapters/acme-bot", content=tar_of(folder), headers=TAR)
        assert "only upload weights as adapter_model.safetensors" in reply.text
