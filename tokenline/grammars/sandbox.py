"""Starts the process that builds grammars, `sandbox_process`, and talks to it."""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenline.contract import Vocabulary
from tokenline.grammars.sandbox_protocol import MODULE_NAME_BYTES, BuildRequest

START_SECONDS = 60
# Not multiprocessing, which would import the caller's main script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from tokenline.grammars.sandbox_process import main; main(int(sys.argv[1]))"
)


class Sandbox:
    """Builds grammars for one vocabulary, each in a process of its own.

    Its fork server starts with it, and ends with `close` or with this process.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._control, theirs = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None
        self._started = asyncio.ensure_future(asyncio.to_thread(self._start, theirs))

    async def run(self, request: BuildRequest, module: str) -> dict[str, Any]:
        """Build a grammar in a fork, and return its messages merged. Cancelling this ends the fork.

        `module` is imported before the fork, to spare each fork that time. `ConnectionError` means
        that the fork server is gone.
        """
        await asyncio.shield(self._started)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                name = module.encode().ljust(MODULE_NAME_BYTES)
                socket.send_fds(self._control, [name], [theirs.fileno()])
            lines = await _exchange(ours, pickle.dumps(request))
        if not lines:
            raise ConnectionError("the grammar sandbox did not answer")
        report: dict[str, Any] = {}
        for line in lines:
            report |= json.loads(line)
        return report

    async def close(self) -> None:
        """End the fork server. Grammars that are being built still finish."""
        await asyncio.gather(asyncio.shield(self._started), return_exceptions=True)
        self._control.close()
        if self._process:
            self._process.kill()
            await asyncio.to_thread(self._process.wait)

    def _start(self, theirs: socket.socket) -> None:
        # BentoML takes a bento's folder off the path again once it has imported the service.
        home = str(Path(__file__).parents[2])
        path = [*map(str, sys.path)] if home in sys.path else [home, *map(str, sys.path)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump((list(self.vocabulary.pieces), list(self.vocabulary.special_ids)), pipe)
        self._control.settimeout(START_SECONDS)
        if not self._control.recv(1):
            raise ConnectionError("the grammar sandbox did not start")
        self._control.setblocking(False)


async def _exchange(connection: socket.socket, request: bytes) -> list[bytes]:
    """Send a request, and read whole lines until the other side has gone."""
    loop = asyncio.get_running_loop()
    connection.setblocking(False)
    await loop.sock_sendall(connection, request)
    received = bytearray()
    while chunk := await loop.sock_recv(connection, 1 << 18):
        received += chunk
    return bytes(received).split(b"\n")[:-1]
