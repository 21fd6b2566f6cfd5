"""Runs command-line agents from npm against a scripted server, cut off from everything else.

An agent runs programs and calls home, so it gets an empty environment, a fresh home and a network
namespace that has only loopback. A test marked with `isolated` runs again in such a namespace,
where it starts its server and calls `run_agent`.
"""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from dataclasses import replace
from itertools import takewhile
from operator import eq

from runners.pytorch.model import PAGE_TOKENS
from tests.compat.venvs import FOLDER
from tests.support.fake import serve_fake
from tests.support.models import hub_folder, load_tokenizer
from tests.support.server import ROOT

PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
}
KEY = "dummy-key"
CONTEXT_LENGTH = 65536  # an agent's own instructions and tools take up to 20,000 tokens
_INSIDE = "AGENT_TEST_IS_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def install(agent):
    """From npm, on first use. Its install script is left to `run_agent`, as it may start it."""
    folder = FOLDER / f"npm-{agent}"
    stamp = folder / "packages.txt"
    if not stamp.exists() or stamp.read_text() != PACKAGES[agent]:
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run(
            ["npm", "install", "--prefix", folder, *options, PACKAGES[agent]], check=True
        )
        stamp.write_text(PACKAGES[agent])


def isolated(agent):
    """Installs the agent, then runs the test in a new pytest process inside the namespace.

    Fixtures are made on both sides, so the test should start its server itself. The namespace has
    its own processes too, which all end with the test.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            if os.environ.get(_INSIDE):
                return test(*args, **kwargs)
            install(agent)
            hub_folder()  # nothing can be downloaded inside
            name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            pytest = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider"]
            environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
            inside = subprocess.run(
                [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh", *pytest, name],
                cwd=ROOT,
                env=environment | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"},
            )
            assert inside.returncode == 0, "the test failed in its namespace: see its output"
            return None

        return run

    return decorate


def run_agent(agent, arguments, *, home, env=None):
    """What the agent prints. It works in `home`, and sees only `env`, HOME and PATH."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the test must be `isolated`"
    folder = FOLDER / f"npm-{agent}"
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}

    def run(*command):
        done = subprocess.run(
            command,
            cwd=home,
            env=environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("npm", "rebuild", "--prefix", folder, "--offline")  # puts this platform's binary in place
    return run(folder / "node_modules" / ".bin" / agent, *arguments)


@contextlib.contextmanager
def serve_scripted(answer, **settings):
    """A server that takes `KEY`, and whose model writes `answer(the prompt's text)`."""
    tokenizer = load_tokenizer()
    with serve_fake(api_key=KEY, **settings) as server:
        server.engine.info = replace(server.engine.info, context_length=CONTEXT_LENGTH)
        generate = server.runner.generate

        def generate_answer(job):
            server.says(answer(tokenizer.decode(job.prompt_ids)))
            return generate(job)

        server.runner.generate = generate_answer
        yield server


def jobs_with(server, text):
    """The jobs whose prompts hold `text`. Agents also ask for titles and the like on the side."""
    return [job for job in server.runner.jobs if text in load_tokenizer().decode(job.prompt_ids)]


def cached_share(first, second):
    """The part of the first job's prompt that a prefix cache of whole pages gives the second."""
    assert (first.adapter, first.cache_salt) == (second.adapter, second.cache_salt)
    shared = sum(takewhile(bool, map(eq, first.prompt_ids, second.prompt_ids)))
    return shared // PAGE_TOKENS * PAGE_TOKENS / len(first.prompt_ids)
