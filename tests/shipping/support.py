"""Running what the project ships, as commands."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from uv import find_uv_bin

from tests.support.models import load_reference, load_tokenizer
from tests.support.server import Server, free_port, joined
from tests.support.wire import assert_whole

BENTOML = [sys.executable, "-m", "bentoml"]
TOKENLINE = [sys.executable, "-m", "tokenline"]
UV = [find_uv_bin(), "--quiet", "--system-certs"]
WHEEL_FOLDERS = os.environ.get("PIP_FIND_LINKS", "").split()
PROMPT = "Once upon a time"
ENDLESS = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}


@dataclass
class Voiced:
    """A tiny model, an adapter to serve as `voice`, and peft's greedy reply with it."""

    model: Path
    adapter: Path

    def __post_init__(self):
        prompt = load_tokenizer()(PROMPT, return_tensors="pt")
        reference = load_reference(self.model, self.adapter)
        with torch.no_grad():
            voiced = reference.generate(**prompt, max_new_tokens=8, do_sample=False)
            with reference.disable_adapter():
                plain = reference.generate(**prompt, max_new_tokens=8, do_sample=False)
        assert voiced.tolist() != plain.tolist()
        self.ids = voiced[0, -8:].tolist()

    @property
    def settings(self):
        return {"TOKENLINE_MODEL": str(self.model), "TOKENLINE_ADAPTERS": f"voice={self.adapter}"}

    @property
    def arguments(self):
        return [self.model, "--adapter", f"voice={self.adapter}"]

    def assert_served_by(self, server):
        events = server.stream(prompt=PROMPT, adapter="voice", temperature=0, max_tokens=8)
        assert_whole(events)
        assert joined(events, "token_ids") == self.ids
        return events


def environment(env=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLINE_")}
    return inherited | {"BENTOML_DO_NOT_TRACK": "true"} | (env or {})


def attempt(*command, env=None, cwd=None):
    return subprocess.run(command, cwd=cwd, env=environment(env), capture_output=True, text=True)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()


def files_in(folder):
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


@contextlib.contextmanager
def started(*command, port, env=None, cwd=None):
    """A server that may not be ready yet. It and all that it started are gone afterwards."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, cwd=cwd, env=environment(env), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            yield Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        finally:
            if process.poll() is None:
                descendants = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                for straggler in [process, *descendants]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        straggler.kill()


@contextlib.contextmanager
def serving(*command, **options):
    port = free_port()
    with started(*command, "--host=127.0.0.1", f"--port={port}", port=port, **options) as server:
        server.wait_until_ready()
        yield server


def worker_of(server):
    descendants = psutil.Process(server.process.pid).children(recursive=True)
    [worker] = [each for each in descendants if "_bentoml_impl.worker.service" in each.cmdline()]
    return worker


def require(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    if missing:
        pytest.fail(f"these tests need: {' '.join(missing)}", pytrace=False)
