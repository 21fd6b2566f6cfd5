"""The real engine, text layer and API over a scripted runner, for testing the layers above it."""

import asyncio
import contextlib
import functools
import socket
import threading
import time
from unittest import mock

import uvicorn

from tests.support.models import SMOL, hub_folder, load_tokenizer
from tests.support.server import Server
from tokenline.api.app import create_app
from tokenline.api.guards.gate import Guards
from tokenline.contract import LoadedAdapter, Logprobs, ModelInfo, RunnerStatus, Step
from tokenline.engine import Engine
from tokenline.settings import Settings
from tokenline.text.codec import Codec

VOCAB_SIZE = 49152
_shared_codec = functools.cache(Codec.load)  # loading one is most of a start


class FakeRunner:
    """Writes `script` (ids), then an end id; or repeats it if the job has no end ids.

    An exception in the script is raised in its turn. A job waits while `paused` is set.
    A job that goes on from `output_ids` that are not the script's writes `afterwards` instead.
    """

    def __init__(self):
        self.jobs = []
        self.running = 0
        self.reset()

    def reset(self):
        self.script = [1234]
        self.afterwards = [1234]
        self.delay = 0.0
        self.paused = False
        self.ready = True
        self.jobs.clear()

    async def start(self):
        return ModelInfo(context_length=2048, vocab_size=VOCAB_SIZE)

    async def stop(self):
        pass

    def status(self):
        return RunnerStatus(ready=self.ready, alive=True, running=self.running)

    async def load_adapter(self, adapter):
        return LoadedAdapter(size_bytes=1, vocab_size=VOCAB_SIZE)

    async def unload_adapter(self, digest):
        pass

    async def check(self, job):
        pass

    async def generate(self, job):
        self.jobs.append(job)
        self.running += 1
        script, written = [*self.script, *sorted(job.end_ids)[-1:]], list(job.output_ids)
        if any(token != script[i % len(script)] for i, token in enumerate(written)):
            script = [*written, *self.afterwards, *sorted(job.end_ids)[-1:]]
        prompt_logprobs = None
        if (top := job.sampling.prompt_logprobs) is not None:
            prompt_logprobs = [None, *(_logprobs(token, top) for token in job.prompt_ids[1:])]
        try:
            if job.max_tokens == 0:
                yield Step([], "length", prompt_logprobs=prompt_logprobs)
            for count in range(len(written) + 1, job.max_tokens + 1):
                await asyncio.sleep(self.delay)
                while self.paused:
                    await asyncio.sleep(0.01)
                token = script[(count - 1) % len(script)]
                if isinstance(token, BaseException):
                    raise token
                reason = "length" if count == job.max_tokens else None
                reason = "stop" if token in job.end_ids else reason
                top = job.sampling.logprobs
                logprobs = None if top is None else [_logprobs(token, top)]
                yield Step([token], reason, logprobs, prompt_logprobs=prompt_logprobs)
                prompt_logprobs = None
                if reason:
                    return
        finally:
            self.running -= 1


def _logprobs(token, top):
    return Logprobs(-0.5, [((token + i) % VOCAB_SIZE, -0.5 - i) for i in range(top)])


class FakeServer(Server):
    def __init__(self, url, engine, runner):
        self.url, self.engine, self.runner = url, engine, runner

    def says(self, text):
        """Make the runner write `text`, in which special tokens' spellings are control tokens."""
        self.runner.script = load_tokenizer().encode(text, add_special_tokens=False)


def eventually(condition, timeout=400):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serve_fake(runner=None, **settings):
    """Serve, from a thread, on a loopback port, with SmolLM2's tokenizer."""
    runner = runner or FakeRunner()
    engine = Engine(Settings(**{"model": str(hub_folder()), "served_model_name": SMOL} | settings))
    app = create_app()
    app.state.engine = engine
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    server = uvicorn.Server(uvicorn.Config(Guards(app, app), log_level="warning", lifespan="off"))

    async def run():
        with mock.patch.object(Codec, "load", _shared_codec):
            await engine.start(runner)
        await server.serve([listener])
        await engine.stop()

    thread = threading.Thread(target=lambda: asyncio.run(run()), daemon=True)
    thread.start()
    eventually(lambda: server.started or not thread.is_alive(), timeout=500)
    assert server.started
    try:
        yield FakeServer(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, runner)
    finally:
        runner.paused = False
        server.should_exit = server.force_exit = True
        thread.join(60)
