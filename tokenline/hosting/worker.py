"""The process of `bentoml serve` that holds the model.

BentoML leaves it running when the supervisor is killed, lets new connections wait while it drains,
and waits for ever on a client that has stopped reading. This module mends all three.
"""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from types import FrameType

import psutil

from tokenline.hosting import supervisor
from tokenline.settings import Settings

STALLED_SECONDS = 300
logger = logging.getLogger("tokenline")


def prepare(settings: Settings) -> None:
    for name in ("tokenline", "runners", "adapters"):
        logging.getLogger(name).setLevel(logging.INFO)
    if (parent := supervisor.find()) is None:
        return
    threading.Thread(target=_follow, args=[parent], name="follow", daemon=True).start()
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
    if supervisor.find() is None:
        return
    for _, address, port in _listeners()[:1]:
        host = f"[{address}]" if address.version == 6 else str(address)
        host = "localhost" if address.is_unspecified else host
        logger.info("The playground is at http://%s:%d/chat", host, port)


def _listeners() -> list[tuple[int, ipaddress.IPv4Address | ipaddress.IPv6Address, int]]:
    """The file descriptor, address and port of each socket that this process listens on."""
    return [
        (listener.fd, ipaddress.ip_address(listener.laddr.ip), listener.laddr.port)
        for listener in psutil.Process().net_connections("tcp")
        if listener.status == psutil.CONN_LISTEN and listener.laddr
    ]


def _follow(parent: int) -> None:
    while os.getppid() == parent:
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
