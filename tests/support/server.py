"""A real `bentoml serve` process on a free loopback port."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def post(self, path, body, **options):
        return httpx.post(self.url + path, json=body, timeout=300, **options)

    def stream(self, **body):
        """The events of one native request."""
        reply = self.post("/v1/stream", body)
        assert reply.status_code == 200, reply.text
        return [event for line in reply.iter_lines() if "seq" in (event := json.loads(line))]

    def metric(self, name):
        lines = httpx.get(f"{self.url}/metrics", timeout=60).text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith((f"{name} ", f"{name}{{")))

    def wait_until_ready(self, timeout=500):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/readyz", timeout=1).status_code == 200:
                    return
            time.sleep(0.2)
        raise AssertionError(f"the service did not become ready:\n{self.log}")


def joined(events, key="text", index=0):
    """One choice's `text`, `token_ids` or `logprobs`, joined over its deltas."""
    parts = [e[key] for e in events if e["type"] == "delta" and e["index"] == index]
    return "".join(parts) if key == "text" else [item for part in parts for item in part]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(target=".", *, cwd=ROOT, env=None, wait=True, **settings):
    """Settings are keyword arguments: `serve(model=folder, dtype="float32")`."""
    port = free_port()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLINE_")}
    environment |= {f"TOKENLINE_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "bentoml", "serve", target]
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(scratch, "log")
        environment |= {"BENTOML_DO_NOT_TRACK": "true", "BENTOML_HOME": scratch, **(env or {})}
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        server = Server(f"http://127.0.0.1:{port}", process, log_path)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
