"""Every route, as two tenants. A new route fails the first test until it is listed here."""

import json
from contextlib import closing

import pytest

from tests.support.adapters import tar_of, write_adapter
from tests.support.fake import eventually
from tokenline.api.app import create_app
from tokenline.api.guards.access import is_open

SECRET, ABSENT = "acme-secret", "acme-absent"
CHAT = {"messages": [{"role": "user", "content": "a"}]}
# A route, its field for the adapter, and the rest of a body.
GENERATING = [
    ("POST /v1/stream", "adapter", {"prompt": "a"}),
    ("POST /v1/generate", "adapter_name", {"prompt": "a"}),
    ("POST /v1/generate_stream", "adapter_name", {"prompt": "a"}),
    ("POST /v1/responses", "model", {"input": "a", "background": True}),
    *(
        (route, "model", body | {"stream": stream})
        for stream in (False, True)
        for route, body in [
            ("POST /v1/chat/completions", CHAT),
            ("POST /v1/completions", {"prompt": "a"}),
            ("POST /v1/completions", {"prompt": ["a", "b"], "echo": True}),
            ("POST /v1/responses", {"input": "a"}),
            ("POST /v1/messages", CHAT | {"max_tokens": 4}),
            ("POST /completions", {"prompt": "a"}),
            ("POST /generate", {"prompt": "a"}),
        ]
    ),
]
READING = [
    ("POST /v1/messages/count_tokens", "model", CHAT),
    ("POST /v1/responses/input_tokens", "model", {"input": "Hi"}),
    ("POST /tokenize", "model", {"prompt": "a"}),
    ("POST /detokenize", "model", {"tokens": [5]}),
    ("GET /v1/models/{model}", None, None),
    ("GET /v1/adapters/{name}/versions", None, None),
]
CHANGING = [
    ("PUT /v1/adapters/{name}", None, {"source": "/nowhere"}),
    ("PUT /v1/adapters/{name}", None, b"not a tar"),
    ("PUT /v1/adapters/{name}/traffic", None, {"1": 100}),
    ("DELETE /v1/adapters/{name}", None, None),
    ("POST /v1/load_lora_adapter", "lora_name", {"lora_path": "/nowhere"}),
    ("POST /v1/unload_lora_adapter", "lora_name", {}),
]
STREAMS = ["GET /v1/stream/{stream_id}", "DELETE /v1/stream/{stream_id}"]
RESPONSES = [
    "GET /v1/responses/{response_id}",
    "GET /v1/responses/{response_id}/input_items",
    "POST /v1/responses/{response_id}/cancel",
    "DELETE /v1/responses/{response_id}",
]
LISTING = ["GET /v1/models", "GET /v1/adapters", "GET /v1/usage"]
# These need models that this service lacks, so tests/retrieval/test_tenants.py sweeps them.
POOLING = ["POST /v1/embeddings", "POST /rerank", "POST /v1/rerank", "POST /v2/rerank"]
NAMING_NOTHING = {"POST /v1/metadata": None, "POST /v1/helpers/messages": CHAT}


def filled(route, value):
    before, brace, rest = route.partition("{")
    return before + value + rest.partition("}")[2] if brace else route


def naming(call, who, case, name):
    route, field, body = case
    return call(who, filled(route, name), body | {field: name} if field else body)


def assert_same_as_absent(hidden, absent, name, absent_name):
    assert hidden.status_code == absent.status_code == 404, hidden.request
    assert hidden.text.replace(name, absent_name) == absent.text
    assert hidden.headers.keys() == absent.headers.keys()


def test_every_route_is_swept_here_and_needs_a_key(call):
    routes = {
        f"{method.upper()} {path}"
        for path, operations in create_app().openapi()["paths"].items()
        for method in operations
        if not is_open(path)
    }
    swept = [case[0] for case in (*GENERATING, *READING, *CHANGING)]
    assert routes == {*swept, *STREAMS, *RESPONSES, *LISTING, *POOLING, *NAMING_NOTHING}
    assert {call(None, filled(route, SECRET)).status_code for route in routes} == {401}


@pytest.mark.parametrize("version", ["", "@1"])
def test_anothers_adapter_gets_the_reply_of_one_that_does_not_exist(service, call, version):
    for case in (*GENERATING, *READING, *CHANGING):
        hidden, absent = (naming(call, "beta", case, name + version) for name in (SECRET, ABSENT))
        assert_same_as_absent(hidden, absent, SECRET, ABSENT)
        assert SECRET not in absent.text and "x-adapter-digest" not in hidden.headers
    blend = {"prompt": "a", "adapter": {"shared": 0.5, SECRET + version: 0.5}}
    assert call("beta", "POST /v1/stream", blend).status_code == 404
    assert not service.runner.jobs


def test_its_owner_reaches_it_and_every_reply_names_its_digest(service, call):
    digest = call("acme", f"GET /v1/adapters/{SECRET}/versions").json()["data"][0]["digest"]
    for case in GENERATING:
        reply = naming(call, "acme", case, SECRET)
        assert (reply.status_code, reply.headers.get("x-adapter-digest")) == (200, digest), case
    for case in READING:
        assert naming(call, "acme", case, SECRET).status_code == 200, case
    salts = {job.cache_salt for job in service.runner.jobs}
    assert len(salts) == 1 and "" not in salts
    assert {job.caller for job in service.runner.jobs} == {"tenant:acme"}


def test_no_listing_holds_a_hint_of_another_tenant(call):
    naming(call, "acme", GENERATING[0], SECRET)
    for route, body in (dict.fromkeys(LISTING) | NAMING_NOTHING).items():
        reply = call("beta", route, body)
        assert reply.status_code == 200 and "acme" not in reply.text, route
    for route in LISTING:
        assert SECRET in call("acme", route).text and SECRET in call("admin", route).text


def test_a_tenant_pushes_only_its_own_adapters_and_only_as_uploads(call, adapter_folder):
    for case in CHANGING:
        assert naming(call, "beta", case, "shared").status_code == 403, case
        assert naming(call, "reader", case, "reader-new").status_code == 403, case
        assert naming(call, "api", case, "shared").status_code == 403, case
    source = {"source": str(adapter_folder)}
    assert call("beta", "PUT /v1/adapters/beta-new", source).status_code == 403
    assert call("beta", "PUT /v1/adapters/beta-new", tar_of(adapter_folder)).json()["version"] == 1
    assert naming(call, "beta", GENERATING[0], "beta-new").status_code == 200
    assert naming(call, "acme", GENERATING[0], "beta-new").status_code == 404
    assert call("beta", "DELETE /v1/adapters/beta-new").status_code == 204


def test_a_tenant_needs_leave_to_push_a_template_that_is_not_the_models(service, call, tmp_path):
    def push(who, file_name, text):
        folder = write_adapter(tmp_path / file_name)
        (folder / file_name).write_bytes(text.encode())
        reply = call(who, f"PUT /v1/adapters/{who}-chat", tar_of(folder))
        call(who, f"DELETE /v1/adapters/{who}-chat")
        return reply

    own, other = service.engine.codec._chat.template.source, "{{ messages[0].content }}"
    for file in [
        ("chat_template.jinja", other),
        ("tokenizer_config.json", json.dumps({"chat_template": other})),
    ]:
        refused = push("beta", *file)
        assert refused.status_code == 403 and "may_push_templates" in refused.text
        assert push("acme", *file).status_code == 200
    saved_on_windows = f"\ufeff{own}\n".replace("\n", "\r\n")
    assert push("beta", "chat_template.jinja", saved_on_windows).status_code == 200
    assert push("beta", "tokenizer_config.json", "[").status_code == 400


def assert_private(call, routes, secret_id):
    absent_id = secret_id[:-8] + "0" * 8
    for route in routes:
        hidden, absent = (call("beta", filled(route, each)) for each in (secret_id, absent_id))
        assert_same_as_absent(hidden, absent, secret_id, absent_id)


@pytest.mark.parametrize("resumable", [False, True])
def test_anothers_stream_cannot_be_read_or_cancelled(service, call, resumable):
    service.runner.paused = True
    body = {"prompt": "a", "resumable": resumable}
    with closing(call("acme", "POST /v1/stream", body, stream=True)) as reply:
        lines = reply.iter_lines()
        stream_id = json.loads(next(lines))["id"]
        eventually(lambda: service.runner.running)
        assert_private(call, STREAMS, stream_id)
        assert service.runner.running
        assert call("acme", f"DELETE /v1/stream/{stream_id}").status_code == 204
        assert '"cancelled"' in "".join(lines)


def test_anothers_response_cannot_be_read_or_built_on(call):
    made = call("acme", "POST /v1/responses", {"input": "a"}).json()
    assert_private(call, RESPONSES, made["id"])
    item = {"type": "item_reference", "id": made["output"][0]["id"]}
    for body in ({"input": "b", "previous_response_id": made["id"]}, {"input": [item]}):
        assert call("beta", "POST /v1/responses", body).status_code == 404
        assert call("acme", "POST /v1/responses", body).status_code == 200
