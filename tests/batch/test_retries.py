import asyncio

import pytest
from typer.testing import CliRunner

from tests.batch.kit import request, requests
from tests.support.fake import serve_fake
from tests.support.server import free_port
from tokenline.batch import progress
from tokenline.cli import app

HANG_UP = None


def refusal(status, message="no"):
    return status, {"error": {"message": message, "type": "error", "code": "refused"}}


def test_passing_failures_are_retried(files, stub):
    failures = [refusal(429), refusal(503), HANG_UP, (502, b"<html>"), refusal(500)]
    stub.answer = lambda body: failures.pop() if failures else (200, body)
    files.write(request("a"))
    files.run(server=stub)
    assert (files.bodies(), len(stub.posts)) == ({"a": {"prompt": "Hi"}}, 6)


def test_a_busy_server_is_waited_for_as_long_as_it_asks(files, stub, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def note_pause(seconds):
        pauses.append(seconds)
        await sleep(seconds if seconds == progress.PLAIN_LINE_SECONDS else 0)

    monkeypatch.setattr(asyncio, "sleep", note_pause)
    failures = [(*refusal(429), [("Retry-After", "7")])] * 3
    stub.answer = lambda body: failures.pop() if failures else (200, body)
    files.write(request("a"))
    assert "0 with errors" in files.run("--retry-seconds", "0", server=stub)
    assert sum(7 <= seconds < 8 for seconds in pauses) == 3


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (HANG_UP, "lost the connection"),
        (refusal(503, "not ready"), "not ready"),
        (refusal(401, "a valid key is needed"), "a valid key is needed"),
        ((404, b"<html>No such site</html>"), "No such site"),
        ((200, b"<html>Sign in</html>"), "not a JSON object"),
    ],
)
def test_a_fault_of_the_endpoint_stops_the_run_with_no_error_lines(files, stub, failure, cause):
    stub.answer = lambda body: failure if len(stub.posts) > 3 else (200, body)
    files.write(*requests(50))
    message = files.run("--retry-seconds", "0.02", "--concurrency", "1", server=stub, exit_code=1)
    assert cause in message and "3 of 50 lines done, 0 with errors" in message
    del stub.answer
    assert "50 of 50 lines done, 0 with errors; this run did 47" in files.run(server=stub)


@pytest.mark.parametrize(
    ("failure", "num_tries"), [(refusal(404), 1), ((413, b"<html>"), 1), (refusal(500), 3)]
)
def test_a_fault_of_one_line_is_its_result(files, stub, failure, num_tries):
    stub.answer = lambda body: failure if body["prompt"] == "Number 1" else (200, body)
    files.write(*requests(3))
    files.run(server=stub)
    assert [each["custom_id"] for each in files.results() if each["error"]] == ["r1"]
    assert len(stub.posts) == 2 + num_tries


def test_a_wrong_address_or_key_is_found_before_any_line_is_sent(files):
    files.write(b"junk", *requests(2))
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot reach {address}" in files.run("--endpoint", address, exit_code=1)
    with serve_fake(api_key="secret") as server:
        assert "a valid key" in files.run("--api-key", "wrong", server=server, exit_code=1)
        assert files.results() == []
        assert "3 of 3 lines done, 1 with" in files.run("--api-key", "secret", server=server)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_names_the_count_and_why_it_waits(files, stub, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "REDRAW_SECONDS" if is_terminal else "PLAIN_LINE_SECONDS", 0.001)
    busy = refusal(429, "full\x1b[2J")
    stub.answer = lambda body: busy if 1 < len(stub.posts) < 6 else (200, body)
    files.write(*requests(2))
    arguments = [*files.arguments, "--endpoint", stub.url, "--concurrency", "1"]
    variables = {"FORCE_COLOR": "1" if is_terminal else None, "TERM": "xterm", "COLUMNS": "200"}
    printed = CliRunner().invoke(app, arguments, env=variables).stderr
    assert "1 of 2 lines done, 0 with errors, " in printed
    assert r"retrying after 'full\x1b[2J'" in printed
    assert ("\x1b" in printed) == is_terminal
