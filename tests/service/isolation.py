"""Sends each hostile load to a real service, with and without hang-ups, and times the bystanders.

`make soak` runs it before the mixed load.
"""

import asyncio
import contextlib
import re
import threading
import time
from collections import Counter
from urllib.parse import urlsplit

import httpx
import psutil

from tests.service.hostile_requests import HOSTILE_REQUESTS

MAX_PROBE_SECONDS = 1
MAX_TOKEN_SECONDS = 3
MAX_GROWTH_BYTES = 600 << 20
HANG_UP_SECONDS = 0.3  # after the body has been sent
STALL_SECONDS = 3
AFTERMATH_SECONDS = 0.5


class Bystanders:
    """Probes the service and asks it for one token, from threads, and keeps the worst of each."""

    def __init__(self, server, key, adapter):
        self.worst = Counter()
        self.failures = []
        self._server = server
        self._headers = {"X-API-Key": key}
        self._adapter = adapter
        self._done = threading.Event()
        acts = [self._livez, self._token, self._memory]
        self._threads = [threading.Thread(target=self._repeat, args=[act]) for act in acts]

    def __enter__(self):
        self._usual_bytes = self._resident_bytes()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, act):
        with httpx.Client(base_url=self._server.url, timeout=60) as http:
            while not self._done.wait(0.05):
                try:
                    act(http)
                except (httpx.HTTPError, psutil.Error) as error:
                    self.failures.append(f"{act.__name__}: {error!r}")
                    return

    def _note(self, name, value):
        self.worst[name] = max(self.worst[name], value)

    def _livez(self, http):
        self._note("livez", http.get("/livez").raise_for_status().elapsed.total_seconds())

    def _token(self, http):
        for model in (None, self._adapter):  # an adapter's steps need the GIL more often
            body = {"model": model, "prompt": "Hello", "max_tokens": 1}
            reply = http.post("/v1/completions", json=body, headers=self._headers)
            self._note("token", reply.raise_for_status().elapsed.total_seconds())

    def _memory(self, _):
        self._note("growth", self._resident_bytes() - self._usual_bytes)

    def _resident_bytes(self):
        return sum(p.memory_info().rss for p in psutil.Process(self._server.process.pid).children())


async def _send(port, load, content, key, hangs_up):
    """The status, or None if the client left before there was one."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        f"{load.route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content) + load.stalls}\r\n"
    )
    writer.write(f"{head}X-API-Key: {key if load.has_key else ''}\r\n\r\n".encode())
    status = None
    patience = HANG_UP_SECONDS if hangs_up else STALL_SECONDS if load.stalls else None
    try:
        for start in range(0, len(content), 1 << 16):
            writer.write(content[start : start + (1 << 16)])
            await writer.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                status, tail = int(headers.split()[1]), b""
                while b"chunked" in headers and not tail.endswith(b"\r\n0\r\n\r\n"):
                    data = await reader.read(1 << 20)
                    assert data, "the reply was cut"
                    tail = (tail + data)[-8:]
                if load.stalls:
                    await asyncio.Event().wait()
    finally:
        writer.transport.abort()
    return status


async def _send_all(port, load, content, key, hangs_up):
    sends = (_send(port, load, content, key, hangs_up) for _ in range(load.copies))
    return Counter(await asyncio.gather(*sends))


def check_isolation(server, key, adapter, only=""):
    """Print a line for each load whose name matches `only`, and fail if any hurt a bystander."""
    failures = []
    port = urlsplit(server.url).port
    for name, load in HOSTILE_REQUESTS.items():
        if not re.search(only, name):
            continue
        content = load.content()
        for hangs_up in (True, False):  # in this order, as a verdict on a schema is cached
            began = time.monotonic()
            with Bystanders(server, key, adapter) as bystanders:
                statuses = asyncio.run(_send_all(port, load, content, key, hangs_up))
                seconds = time.monotonic() - began
                time.sleep(AFTERMATH_SECONDS)
            worst = bystanders.worst
            line = (
                f"{name + ', hung up' * hangs_up:50} {seconds:5.1f} s  livez {worst['livez']:.2f} s"
                f"  token {worst['token']:.2f} s  {worst['growth'] >> 20:+4} MiB  {dict(statuses)}"
            )
            print(line, *bystanders.failures, flush=True)
            if (
                bystanders.failures
                or statuses.keys() - {None, *load.statuses}
                or worst["livez"] > MAX_PROBE_SECONDS
                or worst["token"] > MAX_TOKEN_SECONDS
                or worst["growth"] > MAX_GROWTH_BYTES
            ):
                failures.append(line)
    assert not failures, "\n".join(["", *failures])
    assert "Traceback" not in server.log, server.log[-5000:]
    assert "The worker" not in server.log, server.log[-5000:]
