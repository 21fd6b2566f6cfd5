"""The two processes of `bentoml serve`: a supervisor, and the worker that holds the model.

BentoML restarts a worker that fails to start for ever, leaves a worker running when the
supervisor is killed, lets new connections wait while it drains, and keeps a container running
after its worker has died. This module mends all four.
"""

import asyncio
import atexit
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

import psutil

from tokenline.errors import StartupError
from tokenline.hosting.bento import export_defaults
from tokenline.hub import model_folder
from tokenline.layout import choose_backend
from tokenline.settings import PREFIX, Settings, read_settings, warn_of_unknown_variables

STALLED_SECONDS = 300
_SUPERVISOR = "_TOKENLINE_SUPERVISOR_PID"
_WORKER_MODULE = "_bentoml_impl.worker.service"
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR2}
logger = logging.getLogger("tokenline")


def prepare_supervisor() -> None:
    """Check what is quick to check, and download the model where Ctrl-C can stop it."""
    warn_of_unknown_variables()
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        export_defaults()
        settings = read_settings()
        if settings.backend == "vllm":
            choose_backend(settings)
        folder = model_folder(settings.model)
    except StartupError as error:
        raise SystemExit(_line(error)) from None
    if threading.current_thread() is not threading.main_thread():
        return
    os.environ[f"{PREFIX}MODEL"] = str(folder)  # spares the worker a second visit to the hub
    os.environ[f"{PREFIX}SERVED_MODEL_NAME"] = settings.model_name
    os.environ[_SUPERVISOR] = str(os.getpid())
    signal.signal(signal.SIGUSR2, _stop_with_failure)
    if "BENTOML_CONTAINERIZED" in os.environ and "--reload" not in sys.argv:
        _stop_when_worker_dies()


def prepare_worker(settings: Settings) -> None:
    for name in ("tokenline", "runners", "adapters"):
        logging.getLogger(name).setLevel(logging.INFO)
    if (supervisor := _supervisor()) is None:
        return
    threading.Thread(target=_follow, args=[supervisor], name="follow", daemon=True).start()
    for descriptor, address, _ in _listeners():
        listener = socket.socket(fileno=os.dup(descriptor))
        _drop_stalled_readers(listener)
        _refuse_connections_while_draining(listener)
        if settings.api_key is None and not address.is_loopback:
            logger.warning(
                "Listening on %s with no TOKENLINE_API_KEY: anyone who reaches it can use it.",
                address,
            )


def announce_playground() -> None:
    if _supervisor() is None:
        return
    for _, address, port in _listeners()[:1]:
        host = f"[{address}]" if address.version == 6 else str(address)
        host = "localhost" if address.is_unspecified else host
        logger.info("The playground is at http://%s:%d/chat", host, port)


def fail_start(error: Exception) -> NoReturn:
    """End the worker and its supervisor, with a non-zero exit."""
    if (supervisor := _supervisor()) is None:
        raise error
    if isinstance(error, StartupError):
        print(_line(error), file=sys.stderr, flush=True)
    else:
        logger.error("tokenline failed to start", exc_info=error)
    os.kill(supervisor, signal.SIGUSR2)
    os._exit(1)


def _listeners() -> list[tuple[int, ipaddress.IPv4Address | ipaddress.IPv6Address, int]]:
    """The file descriptor, address and port of each socket that this process listens on."""
    return [
        (listener.fd, ipaddress.ip_address(listener.laddr.ip), listener.laddr.port)
        for listener in psutil.Process().net_connections("tcp")
        if listener.status == psutil.CONN_LISTEN and listener.laddr
    ]


def _line(error: StartupError) -> str:
    return f"tokenline cannot start: {error}"


def _supervisor() -> int | None:
    return os.getppid() if os.environ.get(_SUPERVISOR) == str(os.getppid()) else None


def _stop_with_failure(signum: int, frame: FrameType | None) -> None:
    atexit.register(os._exit, 1)  # BentoML's orderly stop would exit with 0
    signal.raise_signal(signal.SIGTERM)


def _stop_when_worker_dies() -> None:
    """In a container BentoML starts no second worker, so exit and let the platform restart us."""
    # BentoML will replace our signal handlers, but Python still notes each signal in this pipe.
    noted, note = os.pipe()
    os.set_blocking(note, False)
    signal.set_wakeup_fd(note, warn_on_full_buffer=False)

    def has_worker() -> bool:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if _WORKER_MODULE in child.cmdline():
                    return True
        return False

    def watch() -> None:
        while not has_worker():
            time.sleep(0.2)
        while has_worker():
            time.sleep(1)
        os.write(note, b"\0")  # so that the read cannot block
        if _STOP_SIGNALS.isdisjoint(os.read(noted, 1 << 16)):
            print("tokenline stops: its worker has died", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGUSR2)

    threading.Thread(target=watch, name="watch", daemon=True).start()


def _follow(supervisor: int) -> None:
    while os.getppid() == supervisor:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _drop_stalled_readers(listener: socket.socket) -> None:
    """uvicorn would wait for one for ever, even to exit. Connections inherit Linux's option."""
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, STALLED_SECONDS * 1000)


def _refuse_connections_while_draining(listener: socket.socket) -> None:
    """The supervisor holds the same socket open, so closing ours would not refuse anyone."""
    loop = asyncio.get_running_loop()
    drain = signal.getsignal(signal.SIGTERM)

    def refuse() -> None:
        with contextlib.suppress(OSError):  # only Linux can shut a listening socket down
            listener.shutdown(socket.SHUT_RDWR)

    def on_sigterm(signum: int, frame: FrameType | None) -> None:
        if callable(drain):
            drain(signum, frame)
        # uvicorn notices within 0.1 s, and must have stopped accepting first.
        loop.call_soon_threadsafe(loop.call_later, 0.3, refuse)

    signal.signal(signal.SIGTERM, on_sigterm)
