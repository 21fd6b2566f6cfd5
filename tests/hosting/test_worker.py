import asyncio
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.server import free_port
from tokenline.hosting import deaths, worker
from tokenline.settings import Settings


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the option")
def test_a_connection_whose_client_reads_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(worker, "STALLED_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker._drop_stalled_readers(listener)
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            accepted.settimeout(60)
            # With an errno it is the kernel's verdict, and not the limit above.
            with pytest.raises(TimeoutError, match="Errno"):
                accepted.sendall(bytes(64 << 20))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can shut a listener down")
async def test_a_worker_that_follows_a_drained_one_also_refuses_connections(monkeypatch):
    address = "127.0.0.1", free_port()
    usual = signal.signal(signal.SIGTERM, lambda *_: None)
    with socket.create_server(address) as shared:
        shared.shutdown(socket.SHUT_RDWR)  # as the first worker left it
        monkeypatch.setattr(sys, "argv", ["worker", "--fd", str(shared.fileno())])
        monkeypatch.setattr(worker.supervisor, "supervisor_pid", os.getppid)
        monkeypatch.setattr(worker.faulthandler, "enable", lambda: None)
        try:
            worker.prepare(Settings())
            shared.listen()  # as uvicorn does, once the model has loaded
            socket.create_connection(address).close()
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.signal(signal.SIGTERM, usual)
        await asyncio.sleep(0.5)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="the cause is not known here")
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("kill -KILL $$", "died of SIGKILL"),
        ("ulimit -c 0; kill -SEGV $$", "died of SIGSEGV"),
        ("exit 3", "died with exit status 3"),
    ],
)
def test_a_death_is_logged_with_its_cause_and_left_for_bentoml_to_see(caplog, script, words):
    child = subprocess.Popen(["sh", "-c", script])
    deaths._log_end(child.pid, deaths._wait(psutil.Process(child.pid)))
    assert words in caplog.text
    assert child.wait() != 0
