"""Clients that embed texts of mixed lengths, beside llama.cpp's and vLLM's servers."""

import asyncio
import base64
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import aiohttp
import numpy as np

from benchmarks import machine
from benchmarks.comparisons import Case, Entry
from benchmarks.main_cases import PEERS
from benchmarks.results import Target
from benchmarks.servers import Server
from benchmarks.setups import BASE_NAME, LlamaCpp, Tokenline, Vllm
from benchmarks.workloads import Sample, Workload
from tokenline.loadgen import LoadError, random_words

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DIMENSIONS = 384
SPECIAL_TOKENS = 2  # around each text
TEXTS_PER_SECOND = "texts_per_second"
SHORTEST_TOKENS = 8

LLAMA_FLAGS = "--embeddings --parallel 16 --ctx-size 4096 --batch-size 512 --ubatch-size 512"
VLLM_DTYPE = "bfloat16" if machine.has_any(machine.BFLOAT16) else "float32"
VLLM_FLAGS = f"--runner pooling --dtype {VLLM_DTYPE} --kv-cache-memory-bytes {1 << 28}"


@dataclass(frozen=True)
class EmbedTexts(Workload):
    """Texts of up to `prompt_tokens`, with lengths spread evenly on a logarithmic scale."""

    prompt_tokens: int = 256
    texts_per_request: int = 1
    requests_per_client: int = 64

    def __str__(self) -> str:
        requests = f"{self.requests_per_client} requests of {self.texts_per_request}"
        return f"{self.clients} × ({requests}), {SHORTEST_TOKENS} to {self.prompt_tokens} tokens"

    def shrunk(self) -> Self:
        return replace(self, clients=2, requests_per_client=2)

    async def warm_up(self, server: Server, rng: random.Random) -> None:
        await replace(self, requests_per_client=2).measure(server, rng)

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        count = self.clients * self.requests_per_client * self.texts_per_request
        # Every round has the same lengths, in a new order and with new words.
        lengths = np.geomspace(SHORTEST_TOKENS, self.prompt_tokens, count).round().astype(int)
        texts = [random_words(length - SPECIAL_TOKENS, rng) for length in lengths]
        rng.shuffle(texts)
        size = self.texts_per_request
        requests = (texts[start : start + size] for start in range(0, count, size))
        async with aiohttp.ClientSession(server.url) as session:
            began = time.perf_counter()
            counts = await asyncio.gather(
                *(_client(session, requests) for _ in range(self.clients))
            )
            seconds = time.perf_counter() - began
        if sum(counts) != lengths.sum():
            raise LoadError(f"it read texts of {lengths.sum()} tokens as {sum(counts)}")
        return {TEXTS_PER_SECOND: count / seconds, "seconds": seconds}


async def _client(session: aiohttp.ClientSession, requests: Iterator[list[str]]) -> int:
    """Send requests until none is left, and return the tokens that the server counted."""
    num_tokens = 0
    for texts in requests:
        body = {"model": BASE_NAME, "input": texts, "encoding_format": "base64"}
        try:
            async with session.post("/v1/embeddings", json=body) as response:
                if not response.ok:
                    raise LoadError(f"HTTP {response.status}: {(await response.text())[:300]}")
                reply = await response.json()
        except aiohttp.ClientError as error:
            raise LoadError(f"the request failed: {error}") from error
        sizes = [len(base64.b64decode(item["embedding"])) for item in reply["data"]]
        if sizes != [4 * DIMENSIONS] * len(texts):
            raise LoadError(f"its reply is not one vector of {DIMENSIONS} floats for each text")
        num_tokens += reply["usage"]["prompt_tokens"]
    return num_tokens


def _against_peers(workload: EmbedTexts) -> Case:
    entries = [
        Entry("tokenline", Tokenline(MINILM), workload),
        Entry("llama.cpp", LlamaCpp(MINILM, LLAMA_FLAGS), workload),
        Entry("vLLM", Vllm(MINILM, VLLM_FLAGS), workload),
    ]
    return Case(entries, [Target(bound=1.3, over=PEERS, metric=TEXTS_PER_SECOND)])


EMBEDDING_CASES = {
    "embed-texts": _against_peers(EmbedTexts(clients=16)),
    "embed-lists": _against_peers(
        EmbedTexts(clients=16, texts_per_request=16, requests_per_client=4)
    ),
}
