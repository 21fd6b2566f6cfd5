"""The sandbox's side: a small process that forks once for each grammar.

It holds llguidance and the vocabulary, so a fork is ready in a millisecond or two, and losing one
costs nothing. A fork reads its order from a socket, and writes lines of JSON back: first the field
that it is working on, each time that changes, and last the outcome.
"""

import contextlib
import importlib
import json
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tokenline.errors import BadRequestError
from tokenline.grammars.guidance import reason_for, refusal
from tokenline.grammars.patterns import pattern_lark
from tokenline.grammars.relax import MANY_PARTS, relax
from tokenline.grammars.trial import Trial
from tokenline.grammars.wire import MEMORY_BYTES, MODULE_NAME_BYTES, Order
from tokenline.text.constraint import Constraint, styled

MAX_IGNORED = 16


def main(control_fd: int) -> None:
    """Serve until the other end of the control socket closes."""
    # `bentoml serve` signals the worker's children too, while open requests still need this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    trial = Trial(*pickle.load(sys.stdin.buffer))
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(ConnectionError):
        control.sendall(b"\n")
        while True:
            module, fds, _, _ = socket.recv_fds(control, MODULE_NAME_BYTES, 1)
            if not fds:
                return
            with contextlib.suppress(ImportError):  # here once, and not in every fork
                importlib.import_module(module.decode().strip())
            with socket.socket(fileno=fds[0]) as line:
                if os.fork() == 0:
                    control.close()
                    _serve(line, trial)


def _serve(line: socket.socket, trial: Trial) -> NoReturn:
    def send(message: dict[str, Any]) -> None:
        line.sendall(json.dumps(message).encode() + b"\n")

    def work(order: Order) -> NoReturn:
        try:
            send(_outcome(order, trial, send))
        finally:
            os._exit(0)

    try:
        line.setblocking(True)
        send({})  # tells the parent that this process did start
        order: Order = pickle.load(line.makefile("rb"))
        _limit_resources(order)
        threading.Thread(target=work, args=[order]).start()
        line.recv(1)  # returns when the parent hangs up, or dies
    finally:
        os._exit(0)


def _limit_resources(order: Order) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust's last words
    os.nice(order.niceness)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    # Half of what a runner's threads get, so that what passes here is safe there. With no limit
    # on the stack, glibc gives them 2 MiB.
    stack_bytes = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack_bytes = 2 << 20 if stack_bytes == resource.RLIM_INFINITY else min(stack_bytes, 8 << 20)
    threading.stack_size(stack_bytes >> 17 << 16)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, order.cpu_seconds)


def _outcome(order: Order, trial: Trial, send: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    try:
        return {"grammar": _build(pickle.loads(order.constraint), trial, send)}
    except BadRequestError as error:
        return {"refusal": {"message": error.message, "param": error.param, "code": error.code}}
    except (MemoryError, RecursionError):
        return {}
    except Exception:
        return {"bug": traceback.format_exc()}


def _build(
    constraint: Constraint, trial: Trial, send: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    schemas, ignored = [], []
    for given in constraint.schemas:
        send({"param": given.param})
        schema, left_out = relax(given, trial)
        schemas.append(schema)
        ignored += left_out
    patterns = []
    if constraint.pattern:
        send({"param": constraint.pattern.param})
        patterns.append(pattern_lark(constraint.pattern, trial))

    param = constraint.param
    send({"param": param})
    lark = constraint.write_lark(schemas, *patterns)
    began = time.process_time()
    error = trial.compile(lark)
    compile_seconds = time.process_time() - began
    if not error and len(schemas) >= MANY_PARTS:
        error = trial.walk_structure(lark)
    if error:
        raise refusal(reason_for(error), param)
    return {
        "lark": lark,
        "json_schema": styled(schemas[0]) if constraint.is_plain_json else None,
        "param": param,
        "compile_seconds": compile_seconds,
        "mask_seconds": trial.mask_seconds,
        "ignored": ignored[:MAX_IGNORED],
    }
