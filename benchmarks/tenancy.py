"""Workloads of a service with many tenants: a flood, aLoRA judges on one context, and a push."""

import asyncio
import io
import random
import statistics
import tarfile
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from benchmarks import assets
from benchmarks.assets import AdapterSet
from benchmarks.servers import Server
from benchmarks.setups import BASE_NAME, TENANT_KEYS
from benchmarks.workloads import Bodies, Sample, Workload, change_adapter
from tokenline.loadgen import LoadError, LoadGenerator, random_words, request_body

INVOCATION = " yes no"  # a token for each word


@dataclass(frozen=True)
class Flood(Workload):
    """Measures one tenant's time to first token while another tenant floods the server.

    `clients` must equal the server's `MAX_NUM_SEQS`.
    """

    probes: int = 5
    probe_tokens: int = 32
    flood_clients: int = 128

    def __str__(self) -> str:
        return f"{self.probe_tokens} in, beside {self.flood_clients} × ({self.prompt_tokens} in)"

    def shrunk(self) -> Self:
        return replace(self, probes=1)

    async def warm_up(self, server: Server, rng: random.Random) -> None:
        await self._probe(server, rng)

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        batch = self._bodies(server, rng, self.clients - 1)
        # Its prompts go into the prefix cache, so that only its replies run beside the probes.
        busy = LoadGenerator(server.url, TENANT_KEYS["busy"])
        await busy.run([body | {"max_tokens": 1} for body in batch], len(batch))
        baseline = await self._probe_under_load(server, rng, batch, len(batch))
        # Long replies hold every place, and short ones keep new prompts coming.
        flood = self._bodies(server, rng, 4 * self.flood_clients)
        with_long_replies = await self._probe_under_load(server, rng, flood, self.flood_clients)
        flood = [body | {"max_tokens": 8} for body in self._bodies(server, rng, len(flood))]
        with_short_replies = await self._probe_under_load(server, rng, flood, self.flood_clients)
        return {
            "flood_slowdown": max(with_long_replies, with_short_replies) / baseline,
            "beside_batch_seconds": baseline,
            "beside_long_replies_seconds": with_long_replies,
            "beside_short_replies_seconds": with_short_replies,
        }

    async def _probe_under_load(
        self, server: Server, rng: random.Random, bodies: Bodies, clients: int
    ) -> float:
        """The other tenant's median time to first token while the busy tenant sends `bodies`."""
        load = asyncio.create_task(
            LoadGenerator(server.url, TENANT_KEYS["busy"]).run(bodies, clients)
        )
        try:
            await asyncio.sleep(4)  # for the places to fill
            seconds = [await self._probe(server, rng) for _ in range(self.probes)]
            if load.done():
                load.result()
                raise LoadError("the busy tenant finished before the other was measured")
        finally:
            load.cancel()
        await asyncio.wait([load])
        return statistics.median(seconds)

    async def _probe(self, server: Server, rng: random.Random) -> float:
        await asyncio.sleep(rng.uniform(0.1, 0.4))  # so that it arrives at any point of a step
        body = request_body(BASE_NAME, random_words(self.probe_tokens, rng), 1)
        [trace] = await LoadGenerator(server.url, TENANT_KEYS["other"]).run([body], 1)
        return trace.seconds_to_first_token


class Judges(Workload):
    """Each client has its own adapter. All send the same fresh context, and then the invocation."""

    def __str__(self) -> str:
        return f"{super().__str__()}, one context"

    def shrunk(self) -> Self:
        return replace(self, prompt_tokens=self.prompt_tokens // 16)

    def _bodies(self, server: Server, rng: random.Random, count: int) -> Bodies:
        prompt = random_words(self.prompt_tokens - len(INVOCATION.split()), rng) + INVOCATION
        return [body | {"prompt": prompt} for body in super()._bodies(server, rng, count)]


@dataclass(frozen=True, kw_only=True)
class Push(Workload):
    """An adapter that the server has never seen is uploaded as a tar, and then asked."""

    source: AdapterSet

    def __str__(self) -> str:
        return f"a rank-{self.source.rank} adapter is pushed, then {super().__str__()}"

    def shrunk(self) -> Self:
        return self

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        archive = io.BytesIO()
        with tempfile.TemporaryDirectory() as root, tarfile.open(fileobj=archive, mode="w") as tar:
            folder = Path(root) / "adapter"
            self.source.write(assets.model_folder(server.setup.model), folder, rng.getrandbits(32))
            tar.add(folder, arcname=".")
        archive.seek(0)
        [body] = self._bodies(server, rng, 1)
        began = time.perf_counter()
        await change_adapter(server, "PUT", "pushed", tar=archive)
        pushed = time.perf_counter()
        [trace] = await LoadGenerator(server.url).run([body | {"model": "pushed"}], 1)
        await change_adapter(server, "DELETE", "pushed")
        return {"push_seconds": trace.ended - began, "upload_seconds": pushed - began}
