"""Two real replicas behind nginx, and behind vllm-router. The last test stops one of them."""

import contextlib
import json
import sys
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.shipping.support import ENDLESS, PROMPT, TOKENLINE, UV, require, run, started
from tests.support.server import ROOT, free_port
from tests.support.wire import assert_whole, parse_lines

pytestmark = pytest.mark.replicas
Cluster = namedtuple("Cluster", "kind router replicas")
NATIVE, COMPLETIONS, CHAT = "/v1/stream", "/v1/completions", "/v1/chat/completions"
ROUTER = "vllm-router==0.1.17"


def nginx(folder, port, replicas):
    require("nginx")
    config = (ROOT / "deploy/nginx.conf").read_text()
    config = config.replace("127.0.0.1:3000;", f"127.0.0.1:{port};")
    for number, replica in enumerate(replicas, 3001):
        config = config.replace(f"127.0.0.1:{number};", f"{replica.url.removeprefix('http://')};")
    (folder / "nginx.conf").write_text(config)
    return ["nginx", "-c", folder / "nginx.conf", "-p", folder]


def vllm_router(folder, port, replicas):
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder, ROUTER)
    options = "--policy cache_aware --balance-abs-threshold 4 --health-check-interval-secs 5"
    ports = [f"--port={port}", f"--prometheus-port={free_port()}"]
    urls = [replica.url for replica in replicas]
    return [folder / "bin/vllm-router", *options.split(), *ports, "--worker-urls", *urls]


@pytest.fixture(scope="module", params=[nginx, vllm_router])
def cluster(request, voiced, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        serve = [*TOKENLINE, "serve", *voiced.arguments, "--max-num-seqs=4"]
        replicas = [
            stack.enter_context(started(*serve, f"--port={port}", port=port))
            for port in (free_port(), free_port())
        ]
        for replica in replicas:
            replica.wait_until_ready()
        port = free_port()
        command = request.param(tmp_path_factory.mktemp("router"), port, replicas)
        router = stack.enter_context(started(*command, port=port))
        router.wait_until_ready()
        yield Cluster(request.param, router, replicas)


def body_for(route, prompt=PROMPT, **fields):
    body = ENDLESS | {"prompt": prompt} | fields
    if route == NATIVE:
        return body | {"adapter": "voice"}
    if route == CHAT:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return body | {"model": "voice", "stream": True, "stream_options": {"include_usage": True}}


def opened(server, route, body, **options):
    return httpx.stream("POST", server.url + route, json=body, timeout=120, **options)


def tokens_in_whole_reply(server, route, body):
    reply = server.post(route, body)
    assert reply.status_code == 200, reply.text
    if route == NATIVE:
        events = parse_lines([reply.content])
        assert_whole(events)
        return events[-1]["usage"]["completion_tokens"]
    *_, last, done = (line[6:] for line in reply.iter_lines() if line.startswith("data: "))
    assert done == "[DONE]"
    return json.loads(last)["usage"]["completion_tokens"]


def test_an_adapters_reply_passes_unchanged(cluster, voiced):
    voiced.assert_served_by(cluster.router)
    for route in (COMPLETIONS, CHAT):
        assert tokens_in_whole_reply(cluster.router, route, body_for(route, max_tokens=8)) == 8


@pytest.mark.parametrize("route", [NATIVE, CHAT])
def test_a_line_arrives_while_the_next_is_yet_to_be_made(cluster, route):
    """Both replicas are kept full, so the stream's opening line is all that there is to send."""

    def waiting():
        return sum(replica.metric("tokenline_requests_waiting") for replica in cluster.replicas)

    with contextlib.ExitStack() as outer:
        with contextlib.ExitStack() as blockers:
            for replica in cluster.replicas:
                body = body_for(NATIVE, n=64, max_tokens=4000, temperature=1)
                assert blockers.enter_context(opened(replica, NATIVE, body)).status_code == 200
            reply = outer.enter_context(
                opened(cluster.router, route, body_for(route, max_tokens=8))
            )
            lines = reply.iter_lines()
            assert '"id":' in next(lines)
            assert reply.status_code == 200
            assert waiting() > 0
        assert len([line for line in lines if line]) > 1


def test_a_session_resumes_on_its_own_replica(cluster):
    if cluster.kind is vllm_router:
        pytest.skip("vllm-router drops the query, which says where to resume")
    for session in map(str, range(8)):
        headers = {"X-Session-Id": session}
        body = body_for(NATIVE, max_tokens=32, resumable=True)
        with opened(cluster.router, NATIVE, body, headers=headers) as reply:
            start = json.loads(next(reply.iter_lines()))
        url = f"{cluster.router.url}{NATIVE}/{start['id']}?after=0"
        rest = httpx.get(url, headers=headers, timeout=120)
        assert_whole([start, *parse_lines([rest.content])])


def test_stopping_a_replica_under_load_loses_no_request(cluster):
    # vllm-router passes the native route on, but never tries it on a second replica.
    routes = [COMPLETIONS, CHAT, NATIVE] if cluster.kind is nginx else [COMPLETIONS, CHAT]
    stopped = threading.Event()

    def client(number):
        route, after_stop = routes[number % len(routes)], 0
        while after_stop < 3:
            after_stop += stopped.is_set()
            body = body_for(route, f"{number} " * 8, max_tokens=8 << number % 4)
            assert tokens_in_whole_reply(cluster.router, route, body) == body["max_tokens"]

    def busy_replica():
        for _ in range(600):
            for replica in cluster.replicas:
                if replica.metric("tokenline_requests_running") > 1:
                    return replica
            time.sleep(0.1)
        raise AssertionError("no load reached the replicas")

    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(client, number) for number in range(12)]
        try:
            leaving = busy_replica().process
            leaving.terminate()
            assert leaving.wait(120) == 0
        finally:
            stopped.set()
        for each in clients:
            each.result()
