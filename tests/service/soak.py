"""Many clients mix dialects, adapters, hang-ups, slow readers, bad requests and adapter swaps.

`make soak` runs the hostile loads of isolation.py, and then this mix for ten minutes.
test_soak.py runs a short, seeded round of the mix.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from tests.service.isolation import check_isolation
from tests.support import models
from tests.support.compare import NEAR_TIE
from tests.support.fake import eventually
from tests.support.server import joined, serve
from tests.support.wire import assert_whole, parse_lines

PROMPTS = [
    "The capital of France is",
    "東北季風如何影響台灣氣候？",
    "def fibonacci(n):",
    "Once upon a time there was a lighthouse keeper who counted ships. " * 4,
]
BAD_BODIES = [
    b"{",
    b'{"prompt": "\\ud83e"}',
    b'{"prompt": [99999999], "max_tokens": 1}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "seed": 1e40}',
    b'{"prompt": "a", "max_tokens": 99999999}',
    b'{"prompt": ' + b"[" * 5000,
    json.dumps({"prompt": "word " * 100_000}).encode(),
]
TEXT_ROUTES = ["/v1/stream", "/v1/completions", "/generate", "/v1/generate", "/bento/generate"]
SWAPPED = "swapped"
MAX_GROWTH = 0.02  # of resident memory, over the last third


class Soak:
    def __init__(self, server, adapters, admin_key):
        self.server = server
        self.adapters = adapters
        self.admin = {"X-API-Key": admin_key}
        self.model = httpx.get(f"{server.url}/v1/models").json()["data"][0]["id"]
        self.counts = Counter()
        self.greedy_replies = []  # (prompt, adapter, ids)
        self.resident_bytes = []

    async def run(self, clients, keep_going):
        """`keep_going(turn)` tells a client whether to take another turn."""
        limits = httpx.Limits(max_connections=None, keepalive_expiry=1)
        async with httpx.AsyncClient(base_url=self.server.url, timeout=400, limits=limits) as http:
            self.http = http
            await self.swap(random.Random(0))
            watching = asyncio.create_task(self._watch_memory())
            await asyncio.gather(*(self._client(seed, keep_going) for seed in range(clients)))
            watching.cancel()
            await http.delete(f"/v1/adapters/{SWAPPED}", headers=self.admin)

    async def _client(self, seed, keep_going):
        rng = random.Random(seed)
        acts = [self.greedy, self.sampled, self.chat, self.whole, self.resumed]
        acts += [self.hang_up, self.slow_reader, self.bad_request, self.swap]
        turn = 0
        while keep_going(turn):
            act = rng.choice(acts) if turn else acts[seed % len(acts)]
            await act(rng)
            self.counts[act.__name__] += 1
            turn += 1

    async def _watch_memory(self):
        root = psutil.Process(self.server.process.pid)
        while True:
            processes = [root, *root.children(recursive=True)]
            self.resident_bytes.append(sum(p.memory_info().rss for p in processes))
            await asyncio.sleep(2)

    def _body(self, rng, **fields):
        adapter = rng.choice([None, SWAPPED, *self.adapters])
        body = {"prompt": rng.choice(PROMPTS), "max_tokens": rng.randint(1, 24), "adapter": adapter}
        return body | fields

    async def _post(self, path, body):
        reply = await self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply

    async def greedy(self, rng):
        body = self._body(rng, temperature=0)
        events = parse_lines([(await self._post("/v1/stream", body)).content])
        assert_whole(events)
        self.greedy_replies.append((body["prompt"], body["adapter"], joined(events, "token_ids")))

    async def sampled(self, rng):
        body = self._body(rng, n=2, top_p=0.9, logprobs=2, stop=["."], seed=rng.getrandbits(60))
        body["prompt"] = f"{rng.random()} {body['prompt']}"  # new pages push old ones out
        assert_whole(parse_lines([(await self._post("/v1/stream", body)).content]), choices=2)

    async def chat(self, rng):
        body = self._body(rng, stream=True)
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        body["model"] = body.pop("adapter") or self.model
        body["response_format"] = {"type": rng.choice(["text", "json_object"])}
        lines = (await self._post("/v1/chat/completions", body)).text.split("\n\n")
        *chunks, last = [line.removeprefix("data: ") for line in lines if line.startswith("data")]
        reasons = [c["finish_reason"] for chunk in chunks for c in json.loads(chunk)["choices"]]
        assert last == "[DONE]"
        assert len([reason for reason in reasons if reason]) == 1

    async def whole(self, rng):
        path, body = rng.choice(TEXT_ROUTES[1:]), {"prompt": rng.choice(PROMPTS), "max_tokens": 8}
        if path == "/v1/completions":
            body["model"] = self.model
        if path == "/v1/generate":
            body["llm_config"] = {"max_new_tokens": body.pop("max_tokens")}
        assert "error" not in (await self._post(path, body)).json()

    async def resumed(self, rng):
        events = await self._read_some(self._body(rng, resumable=True), rng.randint(1, 2))
        rest = await self.http.get(f"/v1/stream/{events[0]['id']}?after={events[-1]['seq']}")
        assert_whole(events + parse_lines([rest.content]))

    async def hang_up(self, rng):
        await self._read_some(self._body(rng, max_tokens=1000, ignore_eos=True), rng.randint(1, 4))

    async def _read_some(self, body, count):
        async with self.http.stream("POST", "/v1/stream", json=body) as reply:
            assert reply.status_code == 200
            events = []
            async for line in reply.aiter_lines():
                events += parse_lines([f"{line}\n".encode()])
                if len(events) == count:
                    break
            return events

    async def slow_reader(self, rng):
        chunks = []
        async with self.http.stream("POST", "/v1/stream", json=self._body(rng)) as reply:
            async for chunk in reply.aiter_raw(rng.randint(100, 400)):
                chunks.append(chunk)
                await asyncio.sleep(rng.random() * 0.3)
        assert_whole(parse_lines(chunks))

    async def bad_request(self, rng):
        reply = await self.http.post(rng.choice(TEXT_ROUTES), content=rng.choice(BAD_BODIES))
        assert reply.status_code == 400, reply.text

    async def swap(self, rng):
        source = {"source": str(rng.choice(list(self.adapters.values())))}
        reply = await self.http.put(f"/v1/adapters/{SWAPPED}", json=source, headers=self.admin)
        assert reply.is_success, reply.text

    def assert_nothing_is_held(self):
        for gauge in ("requests_running", "requests_waiting", "kv_cache_usage"):
            eventually(lambda gauge=gauge: self.server.metric(f"tokenline_{gauge}") == 0)

    def assert_greedy_replies_match_solo_runs(self):
        assert self.greedy_replies
        solo = {}
        for prompt, adapter, ids in self.greedy_replies:
            candidates = list(self.adapters) if adapter == SWAPPED else [adapter]
            for name in candidates:
                if (prompt, name) not in solo:
                    body = {"prompt": prompt, "adapter": name, "temperature": 0, "logprobs": 2}
                    solo[prompt, name] = joined(
                        self.server.stream(**body, max_tokens=24), "logprobs"
                    )
            assert any(_follows(ids, solo[prompt, name]) for name in candidates), (prompt, adapter)

    def memory_growth(self):
        last_third = self.resident_bytes[len(self.resident_bytes) * 2 // 3 :]
        part = len(last_third) // 4
        return statistics.median(last_third[-part:]) / statistics.median(last_third[:part]) - 1


def _follows(ids, solo):
    for token, entry in zip(ids, solo, strict=False):
        if token != entry["token_id"]:
            best, second = entry["top"]
            return best["logprob"] - second["logprob"] <= NEAR_TIE
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of the mix; 0 skips it")
    parser.add_argument("--only", default="", help="a pattern for the names of hostile loads")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--backend", default="pytorch")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {
            name: models.save_adapter(models.hub_folder(), Path(scratch, name), seed=i, spread=0.01)
            for i, name in enumerate(["first", "second"])
        }
        settings = {
            "backend": options.backend,
            "dtype": options.dtype,
            "adapters": ",".join(f"{name}={folder}" for name, folder in adapters.items()),
            "max_model_len": 2048,
            "max_lora_rank": 8,
            "kv_cache_bytes": "256MiB",  # small enough to fill early, and to force preemption
        }
        with serve(**settings, api_key="soak") as server:
            check_isolation(server, "soak", "first", options.only)
        if options.seconds:
            with serve(**settings, admin_key="soak") as server:
                _mix(Soak(server, adapters, "soak"), options.clients, options.seconds)


def _mix(soak, clients, seconds):
    end = time.monotonic() + seconds
    asyncio.run(soak.run(clients, lambda _: time.monotonic() < end))
    soak.assert_nothing_is_held()
    soak.assert_greedy_replies_match_solo_runs()
    assert "Traceback" not in soak.server.log, soak.server.log[-5000:]
    growth = soak.memory_growth()
    print(f"{soak.counts.total()} turns: {dict(soak.counts)}")
    print(f"{soak.resident_bytes[-1] / 1e6:.0f} MB resident, {growth:+.2%} over the last third")
    assert growth <= MAX_GROWTH


if __name__ == "__main__":
    main()
