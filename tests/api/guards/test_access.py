import httpx
import pytest

from tests.support.fake import serve_fake

FRIEND = "https://app.example"


@pytest.fixture(scope="module")
def locked():
    with serve_fake(api_key="user-key", admin_key="admin-key", allowed_origins=FRIEND) as server:
        yield server


def call(server, headers, method="POST", path="/v1/stream"):
    return httpx.request(method, server.url + path, json={"prompt": "a"}, headers=headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer user-ke"}, 401),
        ({"Authorization": "Basic user-key"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({"Authorization": "Bearer user-key"}, 200),
        ({"Authorization": "bearer admin-key"}, 200),
        ({"Authorization": "Bearer the-gateway's", "X-API-Key": "user-key"}, 200),
    ],
)
def test_generating_needs_a_key(locked, headers, status):
    assert call(locked, headers).status_code == status


def test_every_route_but_the_probe_needs_a_key(locked):
    paths = httpx.get(f"{locked.url}/openapi.json").json()["paths"]
    open_routes = [
        path
        for path, methods in paths.items()
        for method in methods
        if call(locked, {}, method, path).status_code != 401
    ]
    assert open_routes == ["/health"]


@pytest.mark.parametrize(("key", "status"), [("", 401), ("user-key", 403), ("admin-key", 404)])
def test_changing_adapters_needs_the_admin_key(locked, key, status):
    assert call(locked, {"X-API-Key": key}, "DELETE", "/v1/adapters/x").status_code == status


def test_adapters_cannot_be_changed_when_there_is_no_admin_key():
    with serve_fake() as server:
        reply = call(server, {"X-API-Key": ""}, "PUT", "/v1/adapters/x")
    assert reply.status_code == 403
    assert "TOKENLINE_ADMIN_KEY" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://box:3000", "Host": "box:3000"}, 200),
        ({"Origin": "https://box", "Host": "BOX:443"}, 200),
        ({"Origin": "https://public", "Host": "box:3000", "X-Forwarded-Host": "public"}, 200),
        ({"Origin": "http://box:8000", "Host": "box:3000"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://[bad"}, 403),
    ],
)
def test_only_pages_from_this_host_may_call(fake, headers, status):
    reply = call(fake, headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


def test_an_allowed_origin_gets_cors_on_preflights_replies_and_errors(locked):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    replies = [
        call(locked, {"Origin": FRIEND} | asks, "OPTIONS"),
        call(locked, {"Origin": FRIEND, "X-API-Key": "user-key"}),
        call(locked, {"Origin": FRIEND}),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {FRIEND}
    foreign = call(locked, {"Origin": "https://other.example"} | asks, "OPTIONS")
    assert (foreign.status_code, foreign.json()["error"]["code"]) == (403, "origin_not_allowed")
