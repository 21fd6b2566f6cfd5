"""What the clients send, and the figures that one round of it gives."""

import asyncio
import contextlib
import json
import random
import re
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Self

import aiohttp

from benchmarks.assets import AdapterSet, model_folder
from benchmarks.servers import Server
from benchmarks.setups import ADMIN_KEY, BASE_NAME
from tokenline.loadgen import LoadError, LoadGenerator, Trace, random_words, request_body, summarize

Sample = dict[str, float]
Bodies = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    """Clients send random words, and get an exact number of greedy tokens back."""

    clients: int
    prompt_tokens: int = 128
    output_tokens: int = 128
    shared_tokens: int = 0  # before each prompt; the server has seen them in the warm-up
    adapters: int = 0  # how many the requests are spread over

    def __str__(self) -> str:
        shared = f"{self.shared_tokens:,} shared + " if self.shared_tokens else ""
        adapters = f", {self.adapters:,} adapters" if self.adapters else ""
        sizes = f"{shared}{self.prompt_tokens:,} in, {self.output_tokens} out"
        return f"{self.clients} × ({sizes}){adapters}"

    def shrunk(self) -> Self:
        """A tiny version, which only shows that the harness and the servers work."""
        return replace(
            self,
            clients=min(self.clients, 2 + self.clients // 40),
            prompt_tokens=self.prompt_tokens // 16,
            output_tokens=self.output_tokens // 8,
            shared_tokens=self.shared_tokens // 16,
        )

    async def warm_up(self, server: Server, rng: random.Random) -> None:
        short = replace(self, prompt_tokens=8, output_tokens=4)
        if self.shared_tokens:  # alone first, or each client would have the prefix read for it
            await LoadGenerator(server.url).run(short._bodies(server, rng, 1), 1)
        count = min(self.clients, 16)
        await LoadGenerator(server.url).run(short._bodies(server, rng, count), count)

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        """Run one timed round, and return its figures by metric."""
        return await self._load(server, self._bodies(server, rng, self.clients))

    async def _load(self, server: Server, bodies: Bodies) -> Sample:
        traces = await LoadGenerator(server.url).run(bodies, self.clients)
        asked = self.shared_tokens + self.prompt_tokens
        if others := {trace.prompt_tokens for trace in traces} - {asked}:
            raise LoadError(f"it read a prompt of {asked} tokens as {others.pop()}")
        return figures(traces)

    def _bodies(self, server: Server, rng: random.Random, count: int) -> Bodies:
        shared = random_words(self.shared_tokens, random.Random(0))
        prompts = [shared + random_words(self.prompt_tokens, rng) for _ in range(count)]
        return [
            request_body(BASE_NAME, prompt, self.output_tokens)
            | server.setup.adapter_fields(self._adapter(index, rng) if self.adapters else None)
            for index, prompt in enumerate(prompts)
        ]

    def _adapter(self, index: int, rng: random.Random) -> int:
        return index % self.adapters


class Zipf(Workload):
    """Adapter k is picked in proportion to 1 / k. Each client sends two requests in a row."""

    def __str__(self) -> str:
        return f"{super().__str__()}, twice in a row"

    async def warm_up(self, server: Server, rng: random.Random) -> None:
        # Enough draws to fill the adapter cache, so that a miss in a timed round also evicts.
        short = replace(self, prompt_tokens=1, output_tokens=1)
        await LoadGenerator(server.url).run(
            short._bodies(server, rng, 8 * self.clients), self.clients
        )

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        sample = await self._load(server, self._bodies(server, rng, 2 * self.clients))
        if budget := server.setup.adapter_budget_bytes:
            lines = re.findall(r"^tokenline_(adapter_\w+) (.+)", server.get("/metrics")[1], re.M)
            sample |= {name: float(value) for name, value in lines}
            sample["adapter_cache_share"] = sample.pop("adapter_cache_bytes") / budget
        return sample

    def _adapter(self, index: int, rng: random.Random) -> int:
        ranks = range(1, self.adapters + 1)
        return rng.choices(ranks, weights=[1 / rank for rank in ranks])[0] - 1


class PeakMemory(Workload):
    """The server's peak memory since its start, less its GGUF file and these requests' KV cache."""

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        await super().measure(server, rng)
        model, kind = server.setup.model, server.setup.gguf
        assert kind
        config = json.loads((model_folder(model) / "config.json").read_bytes())
        head = config["hidden_size"] // config["num_attention_heads"]
        values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head
        kv_bytes = 2 * values * self.clients * (self.prompt_tokens + self.output_tokens)
        needed = server.programs.gguf(model, kind).stat().st_size + kv_bytes
        peak = server.peak_resident_bytes()
        return {"peak_gb": peak / 1e9, "peak_extra_gb": (peak - needed) / 1e9}


class LongPrompt(Workload):
    """Measures how long other clients' streams pause during the prefill of one long prompt."""

    def __str__(self) -> str:
        return f"{self.clients} streams beside a prompt of {self.prompt_tokens:,}"

    def shrunk(self) -> Self:
        return replace(self, prompt_tokens=self.prompt_tokens // 16)  # the streams must outlast it

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        generator = LoadGenerator(server.url)
        others = replace(self, prompt_tokens=8)._bodies(server, rng, self.clients)
        # An end token has no text, so a run of them would look like a pause.
        others = [body | {"min_tokens": self.output_tokens} for body in others]
        streaming = asyncio.create_task(generator.run(others, self.clients))
        await asyncio.sleep(0.5)
        [long] = await generator.run(replace(self, output_tokens=1)._bodies(server, rng, 1), 1)
        return pause_figures(long, await streaming)


class SecondTurn(Workload):
    """A prompt; then that prompt, its reply and a few more words, as an agent sends them."""

    def __str__(self) -> str:
        return f"{super().__str__()}, then all of it and {self.output_tokens} more"

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        generator = LoadGenerator(server.url)
        [body] = self._bodies(server, rng, 1)
        [first] = await generator.run([body], 1)
        prompt = body["prompt"] + first.text + random_words(self.output_tokens, rng)
        [second] = await generator.run([body | {"prompt": prompt}], 1)
        return {
            "second_turn_share": second.seconds_to_first_token / first.seconds_to_first_token,
            "first_turn_seconds": first.seconds_to_first_token,
            "second_turn_seconds": second.seconds_to_first_token,
            "cached_tokens": second.cached_tokens,
        }


@dataclass(frozen=True, kw_only=True)
class OneAdapter(Workload):
    """All clients use one adapter, which is added before the clock starts and deleted after."""

    source: AdapterSet

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        async with self._added(server) as name:
            bodies = self._bodies(server, rng, self.clients)
            return await self._load(server, [body | {"model": name} for body in bodies])

    @contextlib.asynccontextmanager
    async def _added(self, server: Server) -> AsyncIterator[str]:
        [folder] = self.source.folders(server.setup.model)
        await change_adapter(server, "PUT", folder.name, {"source": str(folder)})
        yield folder.name
        await change_adapter(server, "DELETE", folder.name)


class AdapterLoad(OneAdapter):
    """An adapter is added while clients stream from the base model, then used and deleted."""

    def __str__(self) -> str:
        return f"an adapter is added beside {super().__str__()}"

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        generator = LoadGenerator(server.url)
        self.source.root(server.setup.model)  # made before the clock starts
        sizes = [server.resident_bytes()]
        is_loaded = False

        async def stream() -> None:
            while not is_loaded:
                await generator.run(self._bodies(server, rng, self.clients), self.clients)

        async def watch() -> None:
            while True:
                await asyncio.sleep(0.1)
                sizes.append(server.resident_bytes())

        streaming, watching = asyncio.create_task(stream()), asyncio.create_task(watch())
        began = time.perf_counter()
        async with self._added(server) as name:
            seconds, is_loaded = time.perf_counter() - began, True
            await generator.run([request_body(name, random_words(8, rng), 4)], 1)
            await streaming
        await asyncio.sleep(0.5)  # it is unloaded soon after the reply
        watching.cancel()
        return {
            "load_seconds": seconds,
            "peak_added_mb": (max(sizes) - sizes[0]) / 1e6,
            "left_mb": (server.resident_bytes() - sizes[0]) / 1e6,
        }


async def change_adapter(
    server: Server, method: str, name: str, body: Any = None, tar: BinaryIO | None = None
) -> None:
    """Add or delete an adapter with the admin key."""
    url, headers = f"{server.url}/v1/adapters/{name}", {"Authorization": f"Bearer {ADMIN_KEY}"}
    if tar:
        headers["Content-Type"] = "application/x-tar"
    try:
        async with aiohttp.request(method, url, json=body, data=tar, headers=headers) as reply:
            if not reply.ok:
                raise LoadError(f"{method} {url} answered {reply.status}: {await reply.text()}")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LoadError(f"no reply from {url}: {error}") from None


def pause_figures(long: Trace, others: Sequence[Trace]) -> Sample:
    """The longest gap in the other streams during the long prompt's prefill."""
    began, ended = long.sent, long.arrivals[0]
    if any(trace.arrivals[0] > began or trace.arrivals[-1] < ended for trace in others):
        raise LoadError("the other streams did not run for the whole of the long prompt")
    pause = max(
        gap
        for trace in others
        for before, gap in zip(trace.arrivals, trace.gaps, strict=False)
        if before < ended and before + gap > began
    )
    return {
        "pause_share": pause / (ended - began),
        "pause_seconds": pause,
        "seconds": ended - began,
    }


def figures(traces: Sequence[Trace]) -> Sample:
    """The usual figures of a round: throughput, duration and time to first token."""
    summary = summarize(traces)
    firsts = [trace.seconds_to_first_token for trace in traces]
    counts = {key: summary[key] for key in ("tokens_per_second", "seconds", "cached_tokens")}
    return counts | {"first_token_seconds": statistics.median(firsts)}
