"""One model on two nodes of vLLM's multi-node executor, both on loopback, a stage on each."""

import contextlib
import json

import httpx
import psutil
import pytest

from tests.runners.vllm.processes import descendants, living
from tests.support.fake import eventually
from tests.support.server import free_port, joined, serve

pytestmark = pytest.mark.replicas

LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ASK = {"prompt": "ab", "temperature": 0, "max_tokens": 16, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def settings(tiny_kit):
    return {
        "backend": "vllm",
        "model": tiny_kit.folder,
        "adapters": f"plain={tiny_kit.adapter_folders['plain']}",
        "kv_cache_bytes": "16MiB",
        "max_num_seqs": 2,
    }


def replies(server):
    return [server.stream(**ASK, adapter=adapter) for adapter in (None, "plain")]


def scores(events):
    return [entry["logprob"] for entry in joined(events, "logprobs")]


def assert_same(found, expected):
    for theirs, ours in zip(found, expected, strict=True):
        assert joined(theirs, "token_ids") == joined(ours, "token_ids")
        assert joined(theirs) == joined(ours)
        assert scores(theirs) == pytest.approx(scores(ours), abs=1e-3)


def probe(server, path):
    return httpx.get(server.url + path, timeout=60).status_code


def worker_of(node):
    [worker] = descendants(node.process.pid, "VLLM::Worker")
    return worker


@pytest.mark.timeout(900)
def test_two_nodes_write_what_one_does_and_outlive_the_loss_of_either(settings):
    with serve(**settings) as alone:
        expected = replies(alone)
    assert scores(expected[0]) != pytest.approx(scores(expected[1]), abs=1e-2)
    cluster = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_port()}

    with contextlib.ExitStack() as stack:

        def node(rank):
            arguments = json.dumps(cluster | {"node_rank": rank})
            split = {"pipeline_parallel_size": 2, "vllm_args": arguments}
            server = stack.enter_context(serve(**settings, **split, env=LOOPBACK, wait=False))
            stack.callback(lambda: print(server.log))  # pytest shows it after a failure
            return server

        def wait_until_ready():
            eventually(lambda: follower.process.poll() is not None or is_ready(), 400)
            assert follower.process.poll() is None, follower.log

        def is_ready():
            assert head.process.poll() is None, head.log
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{head.url}/readyz", timeout=1).status_code == 200

        head, follower = node(0), node(1)
        wait_until_ready()
        assert_same(replies(head), expected)

        # The second machine goes while a stream is open.
        machine = [psutil.Process(follower.process.pid), *descendants(follower.process.pid)]
        worker_of(follower).suspend()
        with httpx.stream("POST", f"{head.url}/v1/stream", json=ASK, timeout=120) as reply:
            events = (json.loads(line) for line in reply.iter_lines())
            assert next(events)["type"] == "start"
            for process in machine:
                process.kill()
            assert list(events)[-1]["error"]["code"] == "not_ready"
        assert (probe(head, "/readyz"), probe(head, "/livez")) == (503, 200)
        assert head.post("/v1/stream", ASK).status_code == 503

        follower = node(1)
        wait_until_ready()
        assert_same(replies(head), expected)

        # With no request to show it, the second node sees the head's engine go, and joins the next.
        orphan = worker_of(follower)
        worker_of(head).kill()
        eventually(lambda: not living([orphan]), 30)
        eventually(lambda: not is_ready(), 60)
        wait_until_ready()
        assert_same(replies(head), expected)

        # And an idle head sees the second node stop.
        started = descendants(follower.process.pid)
        follower.process.terminate()
        assert follower.process.wait(60) == 0
        eventually(lambda: not living(started), 30)
        eventually(lambda: probe(head, "/readyz") == 503, 60)
