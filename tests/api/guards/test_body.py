import contextlib
import json
import select
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.fake import eventually, serve_fake
from tests.support.server import joined
from tests.support.wire import parse_lines
from tokenline.api.guards import body, parsing

PRETTY = json.dumps({"prompt": "東"}, ensure_ascii=False, indent=2)


def post(server, content, **headers):
    return httpx.post(f"{server.url}/v1/stream", content=content, headers=headers, timeout=60)


@pytest.mark.parametrize(
    "content",
    [
        PRETTY.encode(),
        PRETTY.encode("utf-8-sig"),
        PRETTY.encode("utf-16"),
        f"\r\n{PRETTY}\n\n".replace("\n", "\r\n").encode(),
    ],
    ids=["plain", "bom", "utf-16", "crlf"],
)
def test_a_body_is_json_however_it_was_saved_and_labelled(fake, content):
    fake.says("ok")
    reply = post(fake, content, **{"Content-Type": "application/x-www-form-urlencoded"})
    assert joined(parse_lines([reply.content])) == "ok"
    assert fake.engine.codec.decode(fake.runner.jobs[0].prompt_ids) == "東"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "exactly one of prompt and messages"),
        (b"prompt=hello", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'["a"]', "must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (rb'{"prompt": "\ud83e"}', "lone surrogate"),
        (rb'{"prompt": "a", "stop": ["\udc00 x"]}', "lone surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature is NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}", "number"),
        (b'{"prompt": ' + b"[" * 64 + b"]" * 64 + b"}", "nested over 64"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested over 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_body_gets_400_with_the_cause(fake, content, words):
    reply = post(fake, content)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("before", ["", '"', "\\", '\\"', '""'])
def test_brackets_in_a_string_are_not_nesting(fake, before):
    body = {"stop": ["x" + before], "prompt": before + "[{" * 200}
    assert fake.post("/v1/stream", body).status_code == 200


@pytest.mark.parametrize("before", ["", '"', "\\", '\\"', "]"])
def test_too_many_arrays_are_refused_before_any_is_built(fake, monkeypatch, before):
    monkeypatch.setattr(parsing, "from_json", None)
    error = fake.post("/v1/stream", {"prompt": before, "stop": [[]] * 40_000}).json()["error"]
    assert "is 40002, over the limit of 32768" in error["message"]


def test_arrays_inside_the_arguments_of_calls_count_too(fake):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 20_000})}}
    reply = fake.post("/v1/stream", {"messages": [{"role": "assistant", "tool_calls": [call] * 2}]})
    assert reply.json()["error"]["code"] == "limit_exceeded"


def test_past_calls_have_the_limit_of_messages(fake):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 2500}
    error = fake.post("/v1/stream", {"messages": [message] * 2}).json()["error"]
    assert "calls is 5000, over the limit of 4096" in error["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_413(fake, chunked):
    chunks = [b" " * 2**20] * 5
    reply = post(fake, iter(chunks) if chunked else b"".join(chunks))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "body_too_large")


def test_half_a_body_is_not_waited_for_without_end(fake, monkeypatch):
    monkeypatch.setattr(body, "READ_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", urlsplit(fake.url).port), 60) as connection:
        connection.sendall(b"POST /v1/stream HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


KEY = {"X-API-Key": "key"}
BUDGET = 2 << 20


@pytest.fixture(scope="module")
def tight():
    with serve_fake(api_key="key", max_body_bytes=1 << 20, max_total_body_bytes=BUDGET) as server:
        yield server


@contextlib.contextmanager
def uploading(server, route, sent, declared, key="key"):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 20) as connection:
        head = f"{route} HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nContent-Length: {declared}"
        connection.sendall(f"{head}\r\n\r\n".encode() + sent)
        yield connection


@pytest.mark.parametrize(
    ("route", "key", "status"),
    [
        ("GET /health", "", 200),
        ("POST /health", "", 405),
        ("GET /chat", "", 200),
        ("POST /v1/stream", "wrong", 401),
        ("POST /nowhere", "key", 404),
        ("GET /v1/models", "key", 200),
        ("PUT /v1/adapters/a", "key", 403),
    ],
)
def test_a_body_that_no_route_will_take_is_not_waited_for(tight, route, key, status):
    with uploading(tight, route, b"[", 1000, key) as connection:
        assert connection.recv(100).startswith(f"HTTP/1.1 {status}".encode())


@pytest.mark.parametrize("size", [60_000, 500_000])
def test_stalled_uploads_are_dropped_to_make_room(tight, size):
    count = 2 * BUDGET // size
    with contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(uploading(tight, "POST /v1/stream", b" " * size, size + 1))
            for _ in range(count)
        ]
        eventually(lambda: len(select.select(stalled, [], [], 0)[0]) >= count - BUDGET // size, 20)
        assert select.select(stalled, [], [], 0)[0][0].recv(100).startswith(b"HTTP/1.1 429")
        assert post(tight, b'{"prompt": "a"}'.ljust(size * 9 // 10), **KEY).status_code == 200


def test_running_requests_hold_their_share_but_leave_room_for_small_ones(tight):
    large = b'{"prompt": "a"}'.ljust(750_000)
    tight.runner.paused = True
    with (
        uploading(tight, "POST /v1/stream", large, len(large)),
        uploading(tight, "POST /v1/stream", large, len(large)),
    ):
        eventually(lambda: tight.runner.running == 2, 20)
        assert post(tight, large, **KEY).json()["error"]["code"] == "bodies_full"
        small = b'{"prompt": "a", "max_tokens": 0}'.ljust(60_000)
        assert post(tight, small, **KEY).status_code == 200
    tight.runner.paused = False
    eventually(lambda: post(tight, large, **KEY).status_code == 200, 20)
