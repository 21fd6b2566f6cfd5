"""Reading the native stream as a strict client would."""

import contextlib
import json
import socket
from collections import Counter
from urllib.parse import urlsplit


def parse_lines(chunks):
    """Events from pieces of the body, cut anywhere. Every line must be one JSON object."""
    events, pending = [], b""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        events += [json.loads(line) for line in lines]
    assert pending == b"", "the last line has no newline"
    return [event for event in events if event["type"] != "ping"]


def assert_whole(events, choices=1):
    """The `seq` and `offset` chains have no gap, and each choice ends exactly once."""
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events] == ["start", *["delta"] * (len(events) - 2), "done"]
    sent, ended = Counter(), set()
    for delta in events[1:-1]:
        assert delta["index"] not in ended
        assert delta["offset"] == sent[delta["index"]]
        sent[delta["index"]] += len(delta["text"])
        if delta["finish_reason"]:
            ended.add(delta["index"])
    assert ended == set(range(choices))
    tokens = sum(len(delta["token_ids"]) for delta in events[1:-1])
    assert events[-1]["usage"]["completion_tokens"] == tokens


@contextlib.contextmanager
def posted(url, path, body):
    """A bare socket that has sent a request and read nothing. Leaving the block hangs up."""
    place, content = urlsplit(url), json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(300)
        connection.connect((place.hostname, place.port))
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        yield connection
