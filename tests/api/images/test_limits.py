"""The limits on images, fetching them, and sharing the runner's time for them."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from yarl import URL

from tests.support.fake import eventually
from tests.support.pictures import (
    chat_part,
    from_user,
    messages_block,
    plain,
    responses_part,
    text_part,
)
from tokenline.images import files, urls
from tokenline.settings import Settings

RED = plain("red")
LARGE = RED + bytes(200_000)  # four times the limit for a body, and two thirds of that for images


def send(server, *sources, key="none", **fields):
    body = {"messages": from_user(*map(chat_part, sources)), **fields}
    return server.post("/v1/chat/completions", body, headers={"Authorization": f"Bearer {key}"})


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return f"{reply.json()['error']['code']}: {reply.json()['error']['message']}"


def open_request(server, source):
    """Send a request on a socket that the test can close."""
    body = json.dumps({"messages": from_user(chat_part(source))})
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    head = f"POST /v1/stream HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize(
    ("sources", "setting"),
    [
        ([RED] * 5, "TOKENLINE_MAX_IMAGES"),
        ([LARGE, RED + bytes(100_000)], "TOKENLINE_MAX_IMAGE_BYTES"),
        ([RED, plain("red", (1001, 1000))], "TOKENLINE_MAX_IMAGE_PIXELS"),
    ],
    ids=["count", "bytes", "pixels"],
)
def test_a_limit_is_checked_before_any_image_is_decoded(seer, sources, setting):
    assert setting in refusal(send(seer, *sources))
    assert not seer.runner.salts
    assert send(seer, *sources[:-1]).status_code == 200


def test_images_that_overflow_the_context_are_not_all_prepared(seer):
    wide = plain("red", (1100, 6))
    assert "context_length_exceeded" in refusal(send(seer, wide, wide, wide, wide))
    assert len(seer.runner.salts) == 2
    assert "of which its images take 2200" in refusal(send(seer, wide, wide))


def test_a_body_may_pass_its_limit_by_images_and_by_nothing_else(seer, fake):
    bodies = {
        "/v1/stream": {"messages": from_user(chat_part(LARGE))},
        "/v1/responses": {"input": from_user(responses_part(LARGE))},
        "/v1/messages": {"messages": from_user(messages_block(LARGE)), "max_tokens": 1},
    }
    assert [seer.post(*each).status_code for each in bodies.items()] == [200] * 3
    for text in (
        "word " * 20_000,
        json.dumps(chat_part(LARGE)),
        chat_part(LARGE)["image_url"]["url"],
    ):
        reply = seer.post("/v1/stream", {"messages": from_user(text_part(text), chat_part(RED))})
        assert reply.status_code == 413
    assert send(seer, LARGE, LARGE).status_code == 413
    assert send(fake, bytes(4 << 20)).status_code == 413


@pytest.mark.parametrize(("module", "name"), [(urls, "read_data_url"), (files, "checked_image")])
def test_a_file_is_read_off_the_event_loop(seer, monkeypatch, module, name):
    original, threads = getattr(module, name), []

    def watched(*arguments):
        threads.append(threading.current_thread().name)
        return original(*arguments)

    monkeypatch.setattr(module, name, watched)
    assert send(seer, LARGE).status_code == 200
    assert ["-work" in thread for thread in threads] == [True]


def test_the_stored_images_of_a_chat_count_for_its_limit(seer):
    body = {"input": from_user(responses_part(LARGE))}
    previous = {"previous_response_id": seer.post("/v1/responses", body).json()["id"]}
    assert seer.post("/v1/responses", {"input": "And?"} | previous).status_code == 200
    assert "TOKENLINE_MAX_IMAGE_BYTES" in refusal(seer.post("/v1/responses", body | previous))


def test_nothing_is_fetched_by_default(seer, unlisted_site):
    assert "TOKENLINE_IMAGE_HOSTS" in refusal(send(seer, unlisted_site.url))
    assert not unlisted_site.requests


def test_a_listed_host_is_fetched_from_and_never_sees_the_key(seer, site):
    assert send(seer, f"{site.url}/redirect?/red.png", key="secret").status_code == 200
    assert seer.runner.colours == [(255, 0, 0)]
    assert [path for path, _ in site.requests] == ["/redirect?/red.png", "/red.png"]
    assert not any("secret" in str(headers) for _, headers in site.requests)


def test_no_spelling_or_redirect_reaches_another_host(seer, site, unlisted_site):
    other = unlisted_site
    for url in (other.url, f"{site.url}/redirect?{other.url}", f"http://{site.host}@{other.host}"):
        assert "image_host_not_allowed" in refusal(send(seer, url))
    assert not other.requests


@pytest.mark.parametrize(
    ("url", "is_listed"),
    [
        ("https://EXAMPLE.com/a.png", True),
        ("http://a.b.example.org", True),
        ("http://example.net:8080", True),
        ("http://example.com:8080", False),
        ("http://example.net", False),
        ("http://example.com.example.net", False),
        ("http://notexample.org", False),
        ("http://[::1%25a.example.org]", False),
    ],
)
def test_how_a_host_is_matched(url, is_listed):
    hosts = Settings(image_hosts="Example.com, *.example.org,example.net:8080").image_hosts
    assert urls._is_listed(URL(url), hosts) is is_listed


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirected more than 5 times"),
        ("/redirect?file:a.png", "neither a data URL"),
        ("/endless", "TOKENLINE_MAX_IMAGE_BYTES"),
    ],
)
def test_a_fetch_that_fails_says_why(seer, site, path, cause):
    assert cause in refusal(send(seer, site.url + path))
    eventually(lambda: seer.engine.images._fetched_bytes == 0, timeout=30)


def test_the_files_fetched_for_open_requests_share_one_budget(seer, site, monkeypatch):
    monkeypatch.setitem(vars(seer.engine.settings), "max_total_body_bytes", 300_000)
    seer.runner.paused = True
    with open_request(seer, f"{site.url}/large"):
        eventually(lambda: seer.runner.running, timeout=30)
        assert send(seer, f"{site.url}/large").status_code == 429
    seer.runner.paused = False
    eventually(lambda: send(seer, f"{site.url}/large").status_code == 200, timeout=30)


def test_a_fetch_that_stalls_is_given_up(seer, site, monkeypatch):
    monkeypatch.setattr(urls, "FETCH_SECONDS", 0.1)
    assert "fetching took over 0.1 s" in refusal(send(seer, f"{site.url}/stalled"))


def test_hanging_up_ends_a_fetch(seer, site, monkeypatch):
    monkeypatch.setattr(urls, "FETCH_SECONDS", 600)
    with open_request(seer, f"{site.url}/stalled"):
        eventually(lambda: site.requests, timeout=30)
    assert site.hung_up.wait(30)


def test_hanging_up_ends_the_wait_for_the_runner_while_text_goes_on(seer):
    seer.runner.holds_images = True
    with open_request(seer, RED):
        eventually(lambda: seer.runner.num_preparing, timeout=30)
        seer.stream(prompt="Hello")
    eventually(lambda: not seer.runner.num_preparing, timeout=30)
    assert len(seer.runner.jobs) == 1


def test_tenants_take_turns_at_the_runner_and_share_no_cached_image(seer_with_tenants):
    server, runner = seer_with_tenants, seer_with_tenants.runner
    assert send(server, RED).status_code == 401
    runner.holds_images = True
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(send, server, RED, key="acme-key") for _ in range(3)]
        eventually(lambda: server.engine._admission._num_admitted == 3 and runner.salts, timeout=30)
        replies.append(pool.submit(send, server, RED, key="beta-key"))
        eventually(lambda: len(runner.salts) > 1, timeout=30)
        runner.holds_images = False
    assert [reply.result().status_code for reply in replies] == [200] * 4
    acme, beta, *later = runner.salts
    assert acme != beta
    assert later == [acme, acme]
    assert {job.cache_salt for job in runner.jobs} == {acme, beta}
