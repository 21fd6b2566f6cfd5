"""The vLLM runner inside a real `bentoml serve`."""

import contextlib
import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.runners.vllm.processes import descendants, living
from tests.support.fake import eventually
from tests.support.server import joined, serve

pytestmark = pytest.mark.vllm

SETTINGS = {"backend": "vllm", "kv_cache_bytes": "16MiB", "max_num_seqs": 1}
STREAM = {"prompt": "a", "max_tokens": 40, "ignore_eos": True}
# We report these ourselves. None of vLLM's own metrics may join them.
GAUGES_FOR_ROUTERS = {
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "lora_requests_info",
}


def probe(server, path):
    return httpx.get(server.url + path, timeout=60).status_code


def engine_core(server):
    return eventually(lambda: descendants(server.process.pid, "VLLM::EngineCore"))[0]


@contextlib.contextmanager
def open_stream(server):
    """The events that follow `start`."""
    with httpx.stream("POST", f"{server.url}/v1/stream", json=STREAM, timeout=300) as reply:
        events = (json.loads(line) for line in reply.iter_lines())
        assert next(events)["type"] == "start"
        yield events


@pytest.mark.parametrize("backend", ["vllm"], indirect=True)
def test_both_runners_write_the_same_for_the_base_and_adapters(server, smol_adapters):
    story = {"prompt": "Yesterday my neighbour told me that", "logprobs": 0}
    chat = {"messages": [{"role": "user", "content": "東京はどこ？"}]}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    json_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    stories = [{**story, "adapter": adapter} for adapter in (None, *smol_adapters)]
    bodies = [*stories, {**chat, "response_format": json_format}]

    def replies(running):
        """Each body alone, then all at once."""

        def reply(body):
            return running.stream(**body, temperature=0, max_tokens=16)

        with ThreadPoolExecutor(len(bodies)) as pool:
            return [*map(reply, bodies), *pool.map(reply, bodies)]

    def scores(events):
        return [entry["logprob"] for entry in joined(events, "logprobs")]

    adapters = ",".join(f"{name}={folder}" for name, folder in smol_adapters.items())
    with serve(backend="pytorch", dtype="float32", adapters=adapters) as pytorch:
        expected = replies(pytorch)
    for body, ours, theirs in zip(bodies * 2, expected, replies(server), strict=True):
        assert joined(theirs, "token_ids") == joined(ours, "token_ids")
        assert joined(theirs) == joined(ours)
        if body in stories:
            assert scores(theirs) == pytest.approx(scores(ours), abs=1e-3)
    for one, other in itertools.combinations(expected[: len(stories)], 2):
        assert scores(one) != pytest.approx(scores(other), abs=1e-2)


def test_a_killed_engine_comes_back_and_sigterm_lets_streams_finish(tiny_kit):
    adapters = f"plain={tiny_kit.adapter_folders['plain']}"
    ask = {"prompt": "ab", "adapter": "plain", "temperature": 0, "max_tokens": 8}
    with serve(model=tiny_kit.folder, adapters=adapters, **SETTINGS) as server:
        before = joined(server.stream(**ask), "token_ids")
        core = engine_core(server)
        core.suspend()  # so that streams stay open
        with open_stream(server) as events:
            core.kill()
            assert list(events)[-1]["error"]["code"] == "not_ready"
        assert (probe(server, "/readyz"), probe(server, "/livez")) == (503, 200)
        assert server.post("/v1/stream", ask).status_code == 503

        server.wait_until_ready()
        assert joined(server.stream(**ask), "token_ids") == before
        metrics = httpx.get(f"{server.url}/metrics", timeout=60).text
        assert set(re.findall(r"^vllm:(\w+)", metrics, re.MULTILINE)) == GAUGES_FOR_ROUTERS

        started, core = descendants(server.process.pid), engine_core(server)
        core.suspend()
        with open_stream(server) as running, open_stream(server) as queued:
            server.process.terminate()
            time.sleep(2)
            core.resume()
            for events in (running, queued):
                assert list(events)[-1]["usage"]["completion_tokens"] == STREAM["max_tokens"]
        server.process.wait(60)
        eventually(lambda: not living(started), 30)


def test_sigkill_leaves_no_engine_behind_whether_it_serves_or_still_starts(tiny_kit):
    with serve(model=tiny_kit.folder, **SETTINGS) as server:
        core = engine_core(server)
        worker = core.parent()
        started = descendants(worker.pid)
        (reaper,) = descendants(worker.pid, "reaper.py")
        folder = Path(reaper.cmdline()[-1])
        assert folder.is_dir()
        worker.kill()
        eventually(lambda: not living(started), 30)
        assert not folder.exists()

        engine_core(server)  # of the worker that BentoML starts next
        started = descendants(server.process.pid)
        server.process.kill()
        eventually(lambda: not living(started))
