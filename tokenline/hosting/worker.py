"""The process of `bentoml serve` that holds the model.

BentoML leaves it running when the supervisor is killed, lets new connections wait while it drains,
and waits for ever on a client that has stopped reading. This module works around all three.
"""

import asyncio
import contextlib
import faulthandler
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType

from tokenline.hosting import supervisor
from tokenline.settings import Settings

STALLED_SECONDS = 300
logger = logging.getLogger("tokenline")


def prepare(settings: Settings) -> None:
    """Set up logging and, under a supervisor, the workarounds. Call it before the models load."""
    for name in ("tokenline", "runners", "adapters"):
        logging.getLogger(name).setLevel(logging.INFO)
    if (parent := supervisor.supervisor_pid()) is None:
        return
    threading.Thread(target=_stop_with, args=[parent], name="watch-parent", daemon=True).start()
    faulthandler.enable()  # a crash in native code leaves each thread's stack in the log
    listener = _listener()
    _drop_stalled_readers(listener)
    _refuse_connections_while_draining(listener)
    address = ipaddress.ip_address(listener.getsockname()[0])
    if not (settings.api_key or settings.keys_file or address.is_loopback):
        logger.warning(
            "Listening on %s with no TOKENLINE_API_KEY: anyone who reaches it can use it.", address
        )


def freeze_garbage_collection() -> None:
    """Exempt what is loaded by now from garbage collection.

    Each full collection would otherwise stop all threads to walk torch, transformers and the model.
    """
    gc.collect()
    gc.freeze()


def announce_playground() -> None:
    """Log the playground's address, which BentoML does not know of."""
    if supervisor.supervisor_pid() is None:
        return
    with _listener() as listener:
        name, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(name)
    host = f"[{address}]" if address.version == 6 else str(address)
    host = "localhost" if address.is_unspecified else host
    logger.info("The playground is at http://%s:%d/chat", host, port)


def _listener() -> socket.socket:
    """The supervisor's socket. After an earlier worker's drain it is bound, but not listening."""
    descriptor = int(sys.argv[sys.argv.index("--fd") + 1])
    return socket.socket(fileno=os.dup(descriptor))


def _stop_with(parent: int) -> None:
    """Wait until the supervisor is gone, and then shut this worker down in the usual way."""
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _drop_stalled_readers(listener: socket.socket) -> None:
    """Have Linux close a connection whose client stops reading.

    uvicorn would wait for such a client for ever, even to exit. Connections inherit this option.
    """
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, STALLED_SECONDS * 1000)


def _refuse_connections_while_draining(listener: socket.socket) -> None:
    """After SIGTERM, shut the listening socket down, so that new clients fail at once.

    The supervisor holds the same socket open, so only closing our copy would leave them waiting.
    """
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
