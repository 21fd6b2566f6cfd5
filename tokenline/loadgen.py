"""The load generator: sends requests to an OpenAI-compatible endpoint, and times the replies.

It often shares its cores with the server. While the clock runs it only stores each network read
with its time; parsing and checking come afterwards.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

Body = Mapping[str, Any]
Reads = list[tuple[float, bytes]]

# After a space, each is one token in the common vocabularies.
WORDS = """
able air answer area art bank bird black blue boat body book box bread bridge brother brown car
case cat chair child city class clean cloud coast cold color corn country cup dark day deep door
dream dry early earth east egg end eye face fall farm fast father field fire fish floor flower food
foot forest free friend front fruit game garden glass gold grass green ground group hair half hand
hard head heart heavy hill home horse hot hour house ice idea iron island key king lake land large
late law letter life light line long machine map market milk money month moon morning mother
mountain music name night north note number ocean office oil old open page paper park people piece
place plan plant point power question rain red river road rock room round salt sand school sea seed
ship short side silver sky sleep slow small snow soft song sound south space spring star stone story
street summer sun table teacher time town train tree valley village voice wall warm water week west
wheel white wind window winter wood word work world year yellow young
""".split()  # noqa: SIM905


class LoadError(Exception):
    """A request failed, or did less work than was asked, so the timing means nothing."""


@dataclass(frozen=True)
class Trace:
    """The timing and token counts of one request. Times are `time.perf_counter()` values."""

    sent: float
    arrivals: Sequence[float]  # of each piece of text; never empty
    ended: float
    text: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def seconds_to_first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def random_words(count: int, rng: random.Random) -> str:
    return "".join(f" {word}" for word in rng.choices(WORDS, k=count))


def request_body(
    model: str, prompt: str, max_tokens: int, *, chat: bool = False, ignore_eos: bool = True
) -> dict[str, Any]:
    """A streamed, greedy request. With `ignore_eos`, a reply short of `max_tokens` is an error."""
    return {
        "model": model,
        **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if ignore_eos else {}),
    }


@dataclass(frozen=True)
class LoadGenerator:
    """Sends streamed requests to one endpoint from concurrent clients. Raises `LoadError`."""

    url: str  # without the final /v1
    api_key: str | None = None
    timeout: float = 600  # seconds of silence

    async def first_model(self) -> str:
        async with self._session() as session:
            reads = await self._fetch(session, "models")
        try:
            return str(json.loads(_joined_bytes(reads))["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise LoadError(f"{self.url} lists no model") from None

    async def run(self, bodies: Sequence[Body], clients: int) -> list[Trace]:
        """Send all bodies, `clients` at a time, and return their traces in the same order."""
        waiting = enumerate(bodies)
        replies: dict[int, tuple[float, Reads]] = {}

        async def client(session: aiohttp.ClientSession) -> None:
            for index, body in waiting:
                route = "chat/completions" if "messages" in body else "completions"
                replies[index] = time.perf_counter(), await self._fetch(session, route, body)

        try:
            async with self._session() as session, asyncio.TaskGroup() as group:
                for _ in range(clients):
                    group.create_task(client(session))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [read_trace(body, *replies[index]) for index, body in enumerate(bodies)]

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Some servers close a connection after a stream without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
        )

    async def _fetch(
        self, session: aiohttp.ClientSession, route: str, body: Body | None = None
    ) -> Reads:
        url = f"{self.url}/v1/{route}"
        try:
            async with session.request("POST" if body else "GET", url, json=body) as reply:
                reads = [(time.perf_counter(), data) async for data in reply.content.iter_any()]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LoadError(f"no reply from {url}: {error}") from None
        if reply.status != 200:
            raise LoadError(f"{url} answered {reply.status}: {_excerpt(_joined_bytes(reads))}")
        return reads


def read_trace(body: Body, sent: float, reads: Reads) -> Trace:
    """Parse a streamed reply, and check it against what `body` asked for."""
    try:
        trace = _parse_stream(sent, reads)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(f"a stream is not OpenAI's: {_excerpt(_joined_bytes(reads))}") from None
    made, asked = trace.output_tokens, body["max_tokens"]
    if body.get("ignore_eos") and made != asked:
        raise LoadError(f"a reply has {made} tokens, not the {asked} asked for with ignore_eos")
    return trace


def _parse_stream(sent: float, reads: Reads) -> Trace:
    arrivals, pieces, usage = [], [], None
    for arrived, event in _events(reads):
        if event.get("error"):
            raise LoadError(f"a stream failed: {json.dumps(event['error'], ensure_ascii=False)}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            if piece := choice.get("text") or delta.get("content") or reasoning:
                arrivals.append(arrived)
                pieces.append(piece)
    if not usage:
        raise LoadError("a stream ended with no usage, so its tokens cannot be counted")
    ended = reads[-1][0]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    counts = map(int, (usage["prompt_tokens"], cached, usage["completion_tokens"]))
    return Trace(sent, arrivals or [ended], ended, "".join(pieces), *counts)


def summarize(traces: Sequence[Trace]) -> dict[str, Any]:
    """Throughput and latencies. The time runs from the first request, so it includes prefill."""
    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in traces)
    return {
        "requests": len(traces),
        "seconds": seconds,
        "prompt_tokens": sum(trace.prompt_tokens for trace in traces),
        "cached_tokens": sum(trace.cached_tokens for trace in traces),
        "output_tokens": output_tokens,
        "tokens_per_second": output_tokens / seconds,
        "time_to_first_token_ms": _distribution_ms(
            [trace.seconds_to_first_token for trace in traces]
        ),
        "time_between_tokens_ms": _distribution_ms([gap for trace in traces for gap in trace.gaps]),
        "request_time_ms": _distribution_ms([trace.ended - trace.sent for trace in traces]),
    }


def _distribution_ms(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = [1000 * value for value in seconds]
    cuts = statistics.quantiles(ms, n=100, method="inclusive") if len(ms) > 1 else ms * 99
    percentiles = {f"p{rank}": cuts[rank - 1] for rank in (50, 90, 99)}
    return {"mean": statistics.fmean(ms), **percentiles, "max": max(ms)}


def _events(reads: Reads) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each server-sent event, with the time of the read that completed it."""
    rest = b""
    for arrived, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            payload = line.removeprefix(b"data:").strip()
            if line.startswith(b"data:") and payload != b"[DONE]":
                yield arrived, json.loads(payload)


def _joined_bytes(reads: Reads) -> bytes:
    return b"".join(data for _, data in reads)


def _excerpt(data: bytes) -> str:
    return " ".join(data[:400].decode(errors="replace").split())
