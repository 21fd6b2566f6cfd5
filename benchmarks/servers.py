"""Server processes that take turns. Outside its turn a server is suspended, so it uses no CPU."""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from benchmarks.assets import ROOT
from benchmarks.setups import Programs, Setup

START_SECONDS = 900


class ServerError(Exception):
    """A server that did not start."""


class Server:
    """A server process on a free port. Making one starts it, and `stop` kills it."""

    def __init__(self, setup: Setup, programs: Programs, log_folder: Path) -> None:
        self.setup = setup
        self.programs = programs
        self.port = _free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = log_folder / f"{type(setup).__name__}-{self.port}.log"
        self.ready_seconds: float | None = None
        command = setup.command(programs, self.port)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLINE_")}
        self._began = time.perf_counter()
        with self.log_path.open("wb") as log:
            self._process = psutil.Popen(
                command,
                cwd=ROOT,
                env=setup.default_environment | inherited | setup.forced_environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        """Wait for the server to answer its probe, and then suspend it."""
        if self.ready_seconds is not None:
            return
        while not self._is_ready():
            if self._process.poll() is not None or self._seconds_since_start() > START_SECONDS:
                raise ServerError("it did not start")
            time.sleep(0.1)
        self.ready_seconds = self._seconds_since_start()
        self._each_process(psutil.Process.suspend)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Let the server run for the length of the block."""
        self._each_process(psutil.Process.resume)
        try:
            yield
        finally:
            self._each_process(psutil.Process.suspend)

    def resident_bytes(self) -> int:
        """The memory of the process tree. A page that two processes share counts twice."""
        sizes: list[int] = []
        self._each_process(lambda process: sizes.append(process.memory_info().rss))
        return sum(sizes)

    def peak_resident_bytes(self) -> int:
        """Each process's own peak since it began, added up. Only Linux keeps these."""
        statuses: list[str] = []
        self._each_process(lambda p: statuses.append(Path(f"/proc/{p.pid}/status").read_text()))
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", "".join(statuses))))

    def get(self, path: str) -> tuple[int, str]:
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def stop(self) -> None:
        # A graceful stop would take seconds from the run, and there is nothing to drain.
        self._each_process(psutil.Process.kill)
        self._process.wait()

    def _seconds_since_start(self) -> float:
        return time.perf_counter() - self._began

    def _is_ready(self) -> bool:
        try:
            return self.get(self.setup.ready_path)[0] == 200
        except (OSError, HTTPException):
            return False

    def _each_process(self, act: Callable[[psutil.Process], None]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)


class ServerPool:
    """The running servers, at most one for each setup. `close` stops them all."""

    def __init__(self, programs: Programs, log_folder: Path) -> None:
        log_folder.mkdir(parents=True, exist_ok=True)
        self.programs = programs
        self.servers: dict[Setup, Server] = {}
        self._log_folder = log_folder

    def start(self, setups: Iterable[Setup]) -> None:
        """Start the missing servers: those whose start is timed one by one, the rest together."""
        new = [setup for setup in dict.fromkeys(setups) if setup not in self.servers]
        groups = [[setup] for setup in new if setup.times_start]
        for group in [*groups, [setup for setup in new if not setup.times_start]]:
            for setup in group:
                print(f"  starting {type(setup).__name__} {setup.flags}", flush=True)
                self.servers[setup] = Server(setup, self.programs, self._log_folder)
            for setup in group:
                with contextlib.suppress(ServerError):  # raised again on its first turn
                    self.servers[setup].wait_until_ready()

    def stop(self, setups: Iterable[Setup]) -> None:
        for setup in self.servers.keys() & set(setups):
            self.servers.pop(setup).stop()

    def close(self) -> None:
        self.stop(self.servers)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
