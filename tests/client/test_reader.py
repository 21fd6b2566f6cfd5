import json
import random

import pytest

from tokenline import BrokenStreamError, Delta, Done, Start, TokenlineError
from tokenline.client import reader
from tokenline.client.reader import StreamReader, http_error
from tokenline.errors import BadRequestError, NotFoundError, OverloadedError, UnavailableError
from tokenline.events import Usage

START = {"type": "start", "seq": 0, "id": "g", "model": "m", "adapter": None, "prompt_tokens": 9}
USAGE = {"prompt_tokens": 9, "cached_tokens": 0, "completion_tokens": 3}


def delta(seq, offset, text, **more):
    fields = {"index": 0, "offset": offset, "text": text, "token_ids": [seq], "finish_reason": None}
    return {"type": "delta", "seq": seq} | fields | more


def done(seq):
    return {"type": "done", "seq": seq, "usage": USAGE}


def wire(*events, end="\n"):
    return "".join(json.dumps(event, ensure_ascii=False) + end for event in events).encode()


def read(*pieces):
    stream = StreamReader()
    return [event for piece in pieces for event in stream.feed(piece)]


WHOLE = [
    START,
    delta(1, 0, "🦩\u2028\x85"),
    {"type": "ping"},
    delta(2, 0, "東", index=1),
    delta(3, 3, "\r\n", finish_reason="length"),
    done(4),
]
EVENTS = [
    Start("g", "m", None, 9),
    Delta(0, 0, "🦩\u2028\x85", [1]),
    Delta(1, 0, "東", [2]),
    Delta(0, 3, "\r\n", [3], "length"),
    Done(Usage(9, 0, 3)),
]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
def test_every_cut_of_the_bytes_gives_the_same_events(end):
    data = wire(*WHOLE, end=end)
    assert read(*(bytes([byte]) for byte in data)) == EVENTS
    for cut in range(len(data)):
        assert read(data[:cut], data[cut:]) == EVENTS


def test_fields_and_kinds_that_a_newer_server_adds_are_passed_over():
    events = read(wire(START, {"type": "news", "seq": 1}, delta(2, 0, "a", colour="red")))
    assert events[1:] == [Delta(0, 0, "a", [2])]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([START, delta(2, 0, "a")], "event 2 came where 1 was due"),
        ([START, delta(1, 0, "a"), delta(1, 0, "a")], "event 1 came where 2 was due"),
        ([START, delta(1, 0, "🦩"), delta(2, 2, "b")], "offset 2, not 1"),
        ([START, delta(1, 0, "ab"), delta(2, 1, "b")], "offset 1, not 2"),
        ([done(0)], "outside"),
        ([START, START | {"seq": 1}], "outside"),
        ([START, delta(1, 0, "a"), done(2), delta(3, 1, "a")], "outside"),
        ([START, done(1)], "no choice"),
    ],
)
def test_a_lost_repeated_or_misplaced_event_is_an_error(events, cause):
    with pytest.raises(BrokenStreamError, match=cause):
        read(wire(*events))


@pytest.mark.parametrize(
    "line",
    [
        b"<html>",
        b"\xff",
        b"7",
        b"[" * 100_000,
        b"{}",
        b'{"type":[]}',
        b'{"type":"error","error":"no"}',
        b'{"type":"delta","seq":1}',
        json.dumps(delta(1, 0, "\ud83e")).encode(),
        json.dumps(delta(1, 0, "a", logprobs=[7])).encode(),
        json.dumps(delta(1, 0, "a", finish_reason="tired")).encode(),
    ],
    ids=lambda line: repr(line[-30:]),
)
def test_a_line_that_is_no_event_is_an_error(line):
    with pytest.raises(BrokenStreamError, match="is no event"):
        read(wire(START), line + b"\n")


def test_a_line_with_no_end_is_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 1000)
    with pytest.raises(BrokenStreamError, match="over 1000 bytes"):
        read(*[b"x" * 100] * 11)


def test_damaged_streams_raise_only_our_errors():
    rng, whole, refused = random.Random(0), wire(*WHOLE), 0
    for _ in range(2000):
        start, end = sorted(rng.choices(range(len(whole)), k=2))
        patch = rng.choice([b"", b"null", b"[]", b"-1", b'"', whole[start:end] * 2, b"\n"])
        try:
            read(whole[:start] + patch + whole[end:])
        except TokenlineError:
            refused += 1
    assert refused > 1000


def test_events_before_an_error_event_come_out_first():
    error = OverloadedError("waited too long", code="queue_timeout")
    data = wire(START, delta(1, 0, "a"), {"type": "error", "seq": 2, "error": error.body()})
    seen = []
    with pytest.raises(OverloadedError, match="waited too long") as raised:
        seen.extend(StreamReader().feed(data))
    assert (len(seen), raised.value.code) == (2, "queue_timeout")


@pytest.mark.parametrize(
    "error",
    [
        BadRequestError("long", param="prompt", code="context_length_exceeded"),
        NotFoundError("no route", code="no_route"),
        UnavailableError("later"),
        TokenlineError("ours"),
    ],
)
def test_an_error_reply_becomes_the_error_that_the_server_raised(error):
    made = http_error(error.status, json.dumps({"error": error.body()}).encode())
    assert (type(made), made.status, made.body()) == (type(error), error.status, error.body())


def test_a_gateways_page_becomes_one_line():
    error = http_error(502, b"<html>\n<h1>Bad Gateway</h1>\n</html>")
    assert (error.status, error.code) == (502, "http_error")
    assert error.message == "the server answered 502: '<html> <h1>Bad Gateway</h1> </html>'"
