"""What an operator sees of a real `bentoml serve` process. A tiny model keeps the load cheap."""

import asyncio
import json
import re
import socket
from urllib.parse import urlsplit

import aiohttp
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake import eventually
from tests.support.models import load_tokenizer, save_tiny_model
from tests.support.server import ROOT, serve
from tests.support.wire import assert_whole, parse_lines

KEY = {"Authorization": "Bearer the-api-key"}


@pytest.fixture(scope="module")
def locked(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with serve(
        model=save_tiny_model(folder, tokenizer=load_tokenizer(), max_position_embeddings=2048),
        backend=backend,
        dtype="float32",
        kv_cache_bytes="64MiB",
        api_key="the-api-key",
        max_num_seqs=16,
        max_queue=48,
        colour="blue",
    ) as server:
        yield server


def generate(server, **body):
    reply = server.post("/v1/stream", {"max_tokens": 4, "ignore_eos": True} | body, headers=KEY)
    return parse_lines([reply.content])


def test_an_unknown_setting_is_warned_of_once(locked):
    assert locked.log.count("TOKENLINE_COLOUR is not a setting") == 1


def test_probes_and_docs_are_open_and_all_else_needs_the_key(locked):
    paths = httpx.get(f"{locked.url}/openapi.json").json()["paths"]
    assert {"/v1/stream", "/bento/generate", "/bento/generate_stream"} <= set(paths)
    statuses = {
        path: httpx.request(method, locked.url + path).status_code
        for path, methods in paths.items()
        for method in methods
    }
    assert {path: status for path, status in statuses.items() if status != 401} == dict.fromkeys(
        ["/health", "/readyz", "/livez", "/metrics"], 200
    )
    for page in ("/docs", "/docs.json", "/schema.json"):
        assert httpx.get(locked.url + page).status_code == 200


def test_a_request_leaves_one_log_line_with_no_prompt_or_key(locked):
    stream_id = generate(locked, prompt="a private matter")[0]["id"]
    locked.post("/v1/stream", {"prompt": "a", "adapter": "x\nforged line"}, headers=KEY)
    eventually(lambda: "forged" in locked.log)
    [line] = [line for line in locked.log.splitlines() if stream_id in line]
    assert "length adapter=None prompt_tokens=3 cached_tokens=0 completion_tokens=4" in line
    assert not re.search("private|the-api-key|^forged", locked.log, re.MULTILINE)


def test_metrics_count_the_work_under_bounded_labels(locked):
    names = ["prompt_tokens_total", "completion_tokens_total", "finishes_total", "errors_total"]
    names += ["time_to_first_token_seconds_count", "time_between_tokens_seconds_count"]
    before = [locked.metric(f"tokenline_{name}") for name in names]
    generate(locked, prompt=[5] * 100)
    generate(locked, prompt=[5] * 100)
    for path in ("/made-up", "/v1/stream/made-up", "/v1/models/made-up", "/assets/made-up"):
        httpx.get(locked.url + path, headers=KEY)
    after = [locked.metric(f"tokenline_{name}") for name in names]
    *counts, gaps = [new - old for new, old in zip(after, before, strict=True)]
    assert counts == [200, 8, 2, 4, 2]
    assert gaps <= 6  # a step may hold several tokens
    assert "made-up" not in httpx.get(f"{locked.url}/metrics").text


def test_the_dashboard_asks_for_metrics_that_exist(locked):
    locked.post("/v1/stream", {})  # so that there is an error to count
    families = text_string_to_metric_families(httpx.get(f"{locked.url}/metrics").text)
    served = {sample.name for family in families for sample in family.samples}
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    asked = set(re.findall(r"tokenline_\w+", queries))
    assert asked
    assert asked <= served


async def test_a_thousand_clients_each_get_an_answer_or_429_while_probes_answer(locked):
    body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(locked.url, connector=connector, headers=KEY) as http:

        async def ask():
            async with http.post("/v1/stream", json=body) as reply:
                if reply.status == 200:
                    assert_whole(parse_lines([await reply.read()]))
                else:
                    assert reply.headers["Retry-After"]
                return reply.status

        crowd = asyncio.gather(*(ask() for _ in range(1000)))
        probes = set()
        while not crowd.done():
            async with http.get("/readyz") as reply:
                probes.add(reply.status)
            await asyncio.sleep(0.1)
    assert set(crowd.result()) == {200, 429}
    assert probes == {200}


def test_huge_and_deep_bodies_are_refused_without_being_kept(locked):
    [worker] = psutil.Process(locked.process.pid).children()
    before = worker.memory_info().rss
    megabytes = [b" " * 2**20] * 100
    bodies = [b"".join(megabytes), iter(megabytes), b"[" * 100_000 + b"]" * 100_000]
    url = f"{locked.url}/v1/stream"
    statuses = [httpx.post(url, content=b, headers=KEY, timeout=120).status_code for b in bodies]
    assert statuses == [413, 413, 400]
    assert worker.memory_info().rss - before < 20 * 2**20


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) != 0


def test_sigterm_lets_open_streams_finish_and_refuses_new_ones(locked):
    """It stops the module's server, so it comes last."""
    family = psutil.Process(locked.process.pid).children(recursive=True)
    body = {"prompt": "a", "n": 16, "max_tokens": 200, "ignore_eos": True}
    url = f"{locked.url}/v1/stream"
    with httpx.stream("POST", url, json=body, headers=KEY, timeout=300) as reply:
        locked.process.terminate()
        eventually(lambda: refuses_connections(locked.url))
        assert locked.process.poll() is None
        events = parse_lines(reply.iter_raw())
    assert_whole(events, choices=16)
    assert events[-1]["usage"]["completion_tokens"] == 3200
    assert locked.process.wait(120) == 0
    assert psutil.wait_procs(family, timeout=60)[1] == []
    assert "Traceback" not in locked.log
    assert "The worker (pid" in locked.log
