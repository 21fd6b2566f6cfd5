"""The first process of `bentoml serve`, which starts the worker and outlives it.

When a worker fails to start, BentoML would restart it for ever. Here that failure ends the service
instead, with one line that says why and a non-zero exit status.
"""

import atexit
import logging
import os
import signal
import sys
import threading
from types import FrameType
from typing import NoReturn

from tokenline.catalog import Catalog
from tokenline.errors import StartupError
from tokenline.hosting import deaths
from tokenline.hosting.bento import export_defaults
from tokenline.layout import choose_backend, follow_if_not_head
from tokenline.settings import PREFIX, read_settings, warn_of_unknown_variables

_PID = "_TOKENLINE_SUPERVISOR_PID"
logger = logging.getLogger("tokenline")


def prepare() -> None:
    """Check what is quick to check, and download the models where Ctrl-C can stop it."""
    warn_of_unknown_variables()
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        export_defaults()
        settings = read_settings()
        if settings.backend == "vllm":
            choose_backend(settings)
        catalog = Catalog(settings)
        follow_if_not_head(settings, catalog.main.folder)
    except StartupError as error:
        raise SystemExit(_failure_line(error)) from None
    deaths.watch_workers()
    if threading.current_thread() is not threading.main_thread():
        return  # only the main thread can handle signals
    for model in catalog.models.values():  # this spares the worker a second visit to the hub
        os.environ[model.settings.variable] = str(model.folder)
        os.environ[PREFIX + model.settings.name.upper()] = model.name
    os.environ[_PID] = str(os.getpid())
    signal.signal(signal.SIGUSR2, _stop_with_failure)


def supervisor_pid() -> int | None:
    """In a worker, its supervisor's process id. None if the service is hosted in some other way."""
    return os.getppid() if os.environ.get(_PID) == str(os.getppid()) else None


def fail_start(error: Exception) -> NoReturn:
    """In a worker: report why it cannot start, and end both it and its supervisor."""
    if (supervisor := supervisor_pid()) is None:
        raise error
    if isinstance(error, StartupError):
        print(_failure_line(error), file=sys.stderr, flush=True)
    else:
        logger.error("tokenline failed to start", exc_info=error)
    os.kill(supervisor, signal.SIGUSR2)
    os._exit(deaths.FAILED_START)


def _failure_line(error: StartupError) -> str:
    return f"tokenline cannot start: {error}"


def _stop_with_failure(signum: int, frame: FrameType | None) -> None:
    atexit.register(os._exit, 1)  # BentoML's orderly stop would exit with 0
    signal.raise_signal(signal.SIGTERM)
