import json

import httpx
import pytest

from tests.support.fake import eventually, serve_fake
from tests.support.server import joined
from tests.support.wire import assert_whole, parse_lines
from tokenline.errors import UnavailableError


def begin(server, count, **body):
    """Read `count` events of a resumable stream, and hang up."""
    body = {"prompt": "a", "resumable": True} | body
    with httpx.stream("POST", f"{server.url}/v1/stream", json=body, timeout=60) as reply:
        lines = reply.iter_lines()
        return [json.loads(next(lines)) for _ in range(count)]


def resume(server, events, after=None):
    after = events[-1]["seq"] if after is None else after
    return httpx.get(f"{server.url}/v1/stream/{events[0]['id']}?after={after}", timeout=60)


def test_a_dropped_stream_goes_on_from_where_it_was_cut(fake):
    fake.says(text := "東北季風帶來的降雨")
    fake.runner.delay = 0.01
    events = begin(fake, 3)
    events += parse_lines([resume(fake, events).content])
    assert_whole(events)
    assert joined(events) == text
    assert parse_lines([resume(fake, events, after=-1).content]) == events
    assert resume(fake, events).content == b""


def test_a_failure_is_kept_as_the_last_event(fake):
    fake.runner.script = [100, UnavailableError("the engine died")]
    events = begin(fake, 2)
    [error] = parse_lines([resume(fake, events).content])
    assert (error["type"], error["seq"]) == ("error", 2)


def test_delete_cancels_a_stream_that_has_no_reader(fake):
    fake.runner.paused = True
    events = begin(fake, 1)
    eventually(lambda: fake.runner.running == 1)
    assert httpx.delete(f"{fake.url}/v1/stream/{events[0]['id']}").status_code == 204
    events += parse_lines([resume(fake, events).content])
    assert_whole(events)
    assert events[1]["finish_reason"] == "cancelled"


@pytest.mark.parametrize(("after", "status"), [(99, 400), (-2, 400), ("x", 400)])
def test_a_place_that_the_stream_never_had_is_refused(fake, after, status):
    reply = resume(fake, begin(fake, 1), after)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, "after")


def test_a_stream_that_was_not_resumable_is_gone(fake):
    assert resume(fake, fake.stream(prompt="a"), after=0).status_code == 410


def test_after_the_grace_time_the_work_is_cancelled_and_the_stream_is_gone():
    with serve_fake(resume_seconds=0.05) as server:
        server.runner.paused = True
        events = begin(server, 1)
        eventually(lambda: server.runner.jobs and server.runner.running == 0)
        assert resume(server, events).status_code == 410


def test_only_the_latest_events_are_kept():
    with serve_fake(resume_buffer_bytes=1000) as server:
        events = server.stream(prompt="a", resumable=True, ignore_eos=True, max_tokens=50)
        assert resume(server, events, after=0).json()["error"]["code"] == "stream_gone"
        assert parse_lines([resume(server, events, after=48).content]) == events[49:]
