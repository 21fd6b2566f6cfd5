"""`tokenline batch` on a file of prompts, beside clients that send such prompts over HTTP."""

import asyncio
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.assets import model_folder
from benchmarks.comparisons import Case, Entry
from benchmarks.main_cases import BATCH, MODEL_135M, tokenline_setup
from benchmarks.results import Target
from benchmarks.servers import Server
from benchmarks.setups import BASE_NAME
from benchmarks.workloads import Bodies, Sample, Workload
from tokenline.loadgen import LoadError

NUM_LINES = 32


class BatchOnServer(Workload):
    """A file of `clients` lines, timed as the command reports it: from when the model is ready."""

    def __str__(self) -> str:
        return f"a file of {super().__str__()}"

    async def measure(self, server: Server, rng: random.Random) -> Sample:
        with tempfile.TemporaryDirectory() as folder:
            input_path, output_path = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            input_path.write_text(_input_text(self._bodies(server, rng, self.clients)))
            arguments = [str(input_path), "--output", str(output_path), *self._flags(server)]
            seconds = await _run_batch(arguments)
            results = [json.loads(line) for line in output_path.read_bytes().splitlines()]
        if errors := [result["error"] for result in results if result["error"]]:
            raise LoadError(errors[0]["message"])
        made = sum(result["response"]["body"]["usage"]["completion_tokens"] for result in results)
        if made != (asked := self.clients * self.output_tokens):
            raise LoadError(f"the results have {made} tokens, not the {asked} asked for")
        return {"tokens_per_second": made / seconds, "seconds": seconds}

    def _flags(self, server: Server) -> list[str]:
        return ["--endpoint", server.url]


class BatchInProcess(BatchOnServer):
    """The command loads the server's model for itself in each round, and the server stays idle."""

    def __str__(self) -> str:
        return f"{super().__str__()}, in process"

    def _flags(self, server: Server) -> list[str]:
        return ["--model", str(model_folder(server.setup.model)), "--served-model-name", BASE_NAME]


def _input_text(bodies: Bodies) -> str:
    whole_reply = {"stream": False, "stream_options": None}
    lines = (
        {"custom_id": str(index), "url": "/v1/completions", "body": body | whole_reply}
        for index, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines)


async def _run_batch(arguments: list[str]) -> float:
    """The seconds that the command's last line names."""
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "tokenline", "batch", *arguments],
        env={name: v for name, v in os.environ.items() if not name.startswith("TOKENLINE_")},
        stderr=asyncio.subprocess.PIPE,
    )
    printed = (await process.communicate())[1].decode(errors="replace")
    if process.returncode or not (match := re.search(r"this run did .* in ([\d.]+) s", printed)):
        raise LoadError(f"tokenline batch ended with {printed[-300:]!r}")
    return float(match[1])


_OVER_HTTP = Entry("tokenline, 16 clients", tokenline_setup(MODEL_135M), BATCH)
_JOBS = [
    Entry("tokenline batch", tokenline_setup(MODEL_135M), BatchInProcess(clients=NUM_LINES)),
    Entry(
        "tokenline batch --endpoint", tokenline_setup(MODEL_135M), BatchOnServer(clients=NUM_LINES)
    ),
]
BATCH_JOB_CASES = {
    "jobs": Case(
        [*_JOBS, _OVER_HTTP],
        [Target(of=entry.name, bound=1, over=(_OVER_HTTP.name,)) for entry in _JOBS],
    )
}
