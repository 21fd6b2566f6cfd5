import json
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.server import joined
from tests.support.wire import parse_lines
from tokenline.api.guards import body, gate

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


@pytest.mark.parametrize(
    "path", ["/v1/stream", "/v1/completions", "/v1/generate", "/generate", "/tokenize"]
)
def test_a_route_takes_the_body_as_the_guards_parsed_it(fake, monkeypatch, path):
    monkeypatch.setattr(gate, "parse_json", lambda *_: {"only_parsed": 1, "prompt": "a"})
    assert fake.post(path, {"prompt": "a"}).json()["error"]["param"] == "only_parsed"


def test_brackets_in_a_string_are_not_nesting(fake):
    assert fake.post("/v1/stream", {"prompt": "[{" * 200}).status_code == 200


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
