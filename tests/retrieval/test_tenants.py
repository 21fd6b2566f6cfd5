"""Keys, limits, usage, the queue and cancellation, over a scripted pooling runner."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import numpy as np
import pytest

from tests.api.tenants.conftest import keys_text
from tests.api.tenants.test_sweep import POOLING, assert_same_as_absent
from tests.retrieval.kit import MARCO, MINILM, hub_model
from tests.support.fake import eventually, serve_fake
from tokenline.callers import ADMIN
from tokenline.contract import LoadedAdapter, RunnerStatus
from tokenline.engine.pooling import FIRST_SLICE_TOKENS
from tokenline.pooling_contract import PoolingInfo

TENANTS = {
    "acme": 'adapters = ["acme-*"]\nweight = 2',
    "beta": "",
    "narrow": "max_sequences = 1",
    "metered": "tokens_per_minute = 6",
    "counted": "",
    "quitter": "",
}
ROUTE = "/v1/embeddings"


class ScriptedRunner:
    """Gives each job a vector of ones. Calls after the first `num_free` wait while it is paused."""

    def __init__(self):
        self.jobs = []
        self.num_open = 0
        self.reset()

    def reset(self):
        self.paused, self.num_free, self.ready = False, 0, True
        self.jobs.clear()

    async def start(self):
        return PoolingInfo(context_length=512, vocab_size=30522, dimensions=1)

    async def stop(self):
        pass

    def status(self):
        return RunnerStatus(ready=self.ready, alive=self.ready)

    async def load_adapter(self, adapter):
        return LoadedAdapter(size_bytes=1, vocab_size=30522)

    async def unload_adapter(self, digest):
        pass

    async def pool(self, jobs):
        self.num_free -= 1
        self.num_open += 1
        try:
            while self.paused and self.num_free < 0:
                await asyncio.sleep(0.01)
        finally:
            self.num_open -= 1
        self.jobs += jobs
        return [np.ones(1, np.float32)] * len(jobs)


@pytest.fixture(scope="module")
def _service(tmp_path_factory, adapter_folder):
    (keys_file := tmp_path_factory.mktemp("tenants") / "keys.toml").write_text(keys_text(TENANTS))
    runner = ScriptedRunner()
    with (
        mock.patch("tokenline.layout.make_pooling_runner", return_value=runner),
        serve_fake(
            embedding_model=str(hub_model(MINILM)),
            rerank_model=str(hub_model(MARCO)),
            keys_file=keys_file,
            adapters=f"acme-secret={adapter_folder}",
            max_num_seqs=2,
            max_queue=2,
            max_input_tokens=5000,
        ) as server,
    ):
        server.pooling = runner
        yield server


@pytest.fixture
def service(_service):
    yield _service
    _service.pooling.reset()


def key(who):
    return {"Authorization": f"Bearer {who}-key"}


def post(service, who, route=ROUTE, **fields):
    body = {"input": "a"} if route == ROUTE else {"query": "a", "documents": ["b"]}
    return service.post(route, body | fields, headers=key(who))


def usage(service, who):
    return httpx.get(f"{service.url}/v1/usage", headers=key(who)).json()["data"]


def metric(service, name):
    lines = service.engine.render_metrics(ADMIN).splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"tokenline_{name} "))


@pytest.mark.parametrize("route", [route.split()[1] for route in POOLING])
def test_an_adapter_exists_only_for_its_tenant(service, route):
    hidden, absent = (post(service, "beta", route, model=f"acme-{x}") for x in ("secret", "absent"))
    assert_same_as_absent(hidden, absent, "acme-secret", "acme-absent")
    assert not service.pooling.jobs

    reply = post(service, "acme", route, model="acme-secret")
    [job] = service.pooling.jobs
    assert job.adapter == reply.headers["X-Adapter-Digest"]
    assert (job.caller, job.weight) == ("tenant:acme", 2)


def test_usage_and_metrics_add_up_the_replies(service):
    names = ["prompt_tokens_total", 'pooled_inputs_total{task="embed"}']
    names += ['pooled_inputs_total{task="rerank"}', "pooling_request_seconds_count"]
    before = np.array([metric(service, name) for name in names])
    replies = [post(service, "counted", input=["a b", "c"]), post(service, "counted", "/v2/rerank")]

    assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [7, 5]
    [row] = usage(service, "counted")
    assert (row["requests"], row["prompt_tokens"], row["completion_tokens"]) == (2, 12, 0)
    assert ([metric(service, name) for name in names] - before).tolist() == [12, 2, 1, 2]


def test_embeddings_spend_the_tokens_that_chat_may_use(service):
    assert post(service, "metered", input="a " * 200).status_code == 200
    chat = service.post("/v1/stream", {"prompt": "a"}, headers=key("metered"))
    for reply in (post(service, "metered"), chat):
        assert (reply.status_code, reply.json()["error"]["code"]) == (429, "token_limit")


def test_the_tokens_of_one_request_are_limited(service):
    error = post(service, "beta", "/v1/rerank", query="a " * 400, documents=["b"] * 13).json()
    assert "TOKENLINE_MAX_INPUT_TOKENS" in error["error"]["message"]
    assert not service.pooling.jobs


def test_a_request_counts_as_one_sequence_and_keeps_no_stream_waiting(service):
    service.pooling.paused = True
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(post, service, who) for who in ("narrow", "beta")]
        try:
            eventually(lambda: service.pooling.num_open == 2)
            assert metric(service, "requests_running") == 2
            assert post(service, "narrow").json()["error"]["code"] == "sequence_limit"
            stream = service.post("/v1/stream", {"prompt": "a"}, headers=key("beta"))
            assert json.loads(stream.text.splitlines()[-1])["type"] == "done"
        finally:
            service.pooling.paused = False
    assert [each.result().status_code for each in waiting] == [200, 200]


def test_a_flood_that_fills_the_queue_makes_room_for_another_tenant(service):
    service.pooling.paused = True
    with ThreadPoolExecutor(8) as threads:
        flood = [threads.submit(post, service, "beta") for _ in range(4)]
        try:
            eventually(lambda: service.pooling.num_open == 4)
            assert post(service, "beta").status_code == 429
            other = threads.submit(post, service, "acme")
            eventually(lambda: any(each.done() for each in flood))
        finally:
            service.pooling.paused = False
    assert other.result().status_code == 200
    assert sorted(each.result().status_code for each in flood) == [200, 200, 200, 429]


def test_hanging_up_drops_the_rest_and_only_what_ran_is_counted(service):
    runner = service.pooling
    runner.paused, runner.num_free = True, 1
    body = json.dumps({"input": [[5] * 256] * 16})
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nX-API-Key: quitter-key\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: runner.jobs and runner.num_open)
    eventually(lambda: service.engine.status().running == 0)

    assert runner.num_open == 0
    assert [row["prompt_tokens"] for row in usage(service, "quitter")] == [FIRST_SLICE_TOKENS]


def test_the_probes_fail_when_a_pooling_model_has_stopped(service):
    service.pooling.ready = False
    assert post(service, "beta").status_code == 503
    assert httpx.get(f"{service.url}/health").status_code == 503
    assert not service.engine.status().alive
