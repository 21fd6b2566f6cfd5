"""A small process that clears up after ours: vLLM's engine would outlive a SIGKILL.

It reads process ids from a pipe. The pipe closes however we end, and it then kills those
processes and removes our folder. It runs as a script, so it imports nothing of the package.
"""

import contextlib
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil


class Reaper:
    """Starts the reaper's process, and tells it which processes to kill when ours ends."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._watched: set[psutil.Process] = set()

    def start(self, folder: Path) -> None:
        command = [sys.executable, "-P", __file__, str(folder)]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def watch(self, processes: set[psutil.Process]) -> None:
        assert self._child and self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            for process in processes - self._watched:
                self._child.stdin.write(b"%d\n" % process.pid)
        self._watched = set(processes)

    def stop(self) -> None:
        if child := self._child:
            self._child = None
            child.communicate()


def kill_trees(roots: Iterable[psutil.Process]) -> None:
    """psutil leaves alone a process that has only taken over one of these ids."""
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _reap(folder: str) -> None:
    # These reach the service's children too, while its streams still need the engine.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    processes = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(line)))
    kill_trees(processes)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
