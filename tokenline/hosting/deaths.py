"""In the supervisor: logs the end of each worker, which BentoML does not do."""

import contextlib
import logging
import os
import signal
import threading
import time

import psutil

FAILED_START = 78  # the exit status of a worker that has itself said why it cannot start
_WORKER_MODULE = "_bentoml_impl.worker.service"
_POLL_SECONDS = 0.25

logger = logging.getLogger("tokenline")


def watch_workers() -> None:
    """Start a thread that logs how each worker ends, for as long as this process lives."""
    logger.setLevel(logging.INFO)
    threading.Thread(target=_watch, name="watch-workers", daemon=True).start()


def _watch() -> None:
    while True:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if _WORKER_MODULE in child.cmdline():
                    _log_end(child.pid, _wait(child))
        time.sleep(_POLL_SECONDS)


def _wait(worker: psutil.Process) -> int | None:
    """Wait for a worker to end, and leave it for BentoML to reap.

    Returns its exit status, or the negated number of the signal that ended it, or None if unknown.
    """
    with contextlib.suppress(ChildProcessError, AttributeError):  # reaped; or no `waitid` here
        if end := os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT):
            return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    return None


def _log_end(pid: int, status: int | None) -> None:
    if status in (0, -signal.SIGTERM, -signal.SIGINT):
        logger.info("The worker (pid %d) has stopped.", pid)
    elif status is None:
        logger.warning("The worker (pid %d) has ended.", pid)
    elif status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        hint = " Memory may have run out." if name == "SIGKILL" else ""
        logger.error("The worker (pid %d) died of %s.%s", pid, name, hint)
    elif status != FAILED_START:
        logger.error("The worker (pid %d) died with exit status %d.", pid, status)
