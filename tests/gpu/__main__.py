"""Runs the GPU tests, then the benchmark, and writes a table. It fails if tokenline does."""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
import triton

from tests.gpu.table import render

TEST_PROCESSES = 6  # their time goes to compiling kernels, on a core each
PART_SHARE = 0.3  # of all the time, at most, for one part


class Workers:
    """Starts workers, and ends those that outlast their time."""

    def __init__(self, folder, device, seconds):
        self.results = folder / "results.jsonl"
        self.results.write_text("")
        self.notes = []
        self._folder, self._device = folder, device
        self._deadline, self._part_seconds = time.monotonic() + seconds, seconds * PART_SHARE

    def run(self, *parts):
        """Run these side by side, and return whether all came to their end."""
        deadline = min(self._deadline, time.monotonic() + self._part_seconds)
        running = {" ".join(part): self._start(part) for part in parts}
        before = len(self.notes)
        try:
            for name, process in running.items():
                try:
                    if process.wait(max(0, deadline - time.monotonic())):
                        self.notes.append(f"{name} failed; see {self._log(name)}")
                except subprocess.TimeoutExpired:
                    self.notes.append(f"{name} ran out of time")
        finally:
            for process in running.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # vLLM has processes of its own
                process.wait()
        return len(self.notes) == before

    def _start(self, part):
        print(name := " ".join(part), file=sys.stderr)
        command = [sys.executable, "-m", "tests.gpu.worker", self.results, self._device, *part]
        settings = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(self._device == "cpu"))}
        with self._log(name).open("w") as log:
            return subprocess.Popen(
                command, env=os.environ | settings, stdout=log, stderr=log, start_new_session=True
            )

    def _log(self, name):
        return self._folder / f"{name.replace(' ', '-')}.log"


def main():
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "build/gpu-check")))
    parser.add_argument("--seconds", type=float, default=450, help="for all of it")
    parser.add_argument("--dry-run", action="store_true", help="a tiny part of it, on the CPU")
    options = parser.parse_args()
    if not (options.dry_run or torch.cuda.is_available()):
        parser.exit(2, "PyTorch sees no CUDA device. `make test-triton` needs none.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    device, shapes, processes = "cuda:0", ["Llama-3.1-8B", "Qwen3-0.6B"], TEST_PROCESSES
    if options.dry_run:
        device, shapes, processes = "cpu", ["tiny"], 1

    workers = Workers(options.out, device, options.seconds)
    is_sound = workers.run(*(("tests", str(i), str(processes)) for i in range(processes)))
    for shape in shapes:
        is_sound &= workers.run(("benchmark", "tokenline", shape))
    for peer in ("transformers", "vllm"):
        if importlib.util.find_spec(peer) is None:
            workers.notes.append(f"{peer} is not installed")
            continue
        for shape in shapes:
            workers.run(("benchmark", peer, shape))

    results = [json.loads(line) for line in workers.results.read_text().splitlines()]
    name = "A dry run, whose figures mean nothing"
    name = name if options.dry_run else torch.cuda.get_device_name()
    versions = (f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
    table = render(f"{name}; {', '.join(versions)}", results, workers.notes)
    (options.out / "gpu-check.md").write_text(table)
    print(table)
    return 0 if is_sound and not any(each.get("error") for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
