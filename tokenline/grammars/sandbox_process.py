"""The sandbox's own process: a fork server, which forks once for each grammar.

It has llguidance and the vocabulary loaded, so a fork is ready in a millisecond or two, and losing
one costs nothing. A fork reads a `BuildRequest` from a socket, and writes lines of JSON back. It
names each field as it starts on it, so that a crash can be blamed on that field, and the outcome
comes last.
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
from tokenline.grammars.sandbox_protocol import MEMORY_BYTES, MODULE_NAME_BYTES, BuildRequest
from tokenline.grammars.tester import GrammarTester
from tokenline.text.constraint import Constraint, styled_schema

MAX_IGNORED = 16
_STACK_UNIT_BYTES = 64 << 10  # a multiple of the page size on every platform


def main(control_fd: int) -> None:
    """Serve until the other end of the control socket closes."""
    # `bentoml serve` signals the worker's children too, while open requests still need this one.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    tester = GrammarTester(*pickle.load(sys.stdin.buffer))
    with socket.socket(fileno=control_fd) as control, contextlib.suppress(ConnectionError):
        control.sendall(b"\n")
        while True:
            module, fds, _, _ = socket.recv_fds(control, MODULE_NAME_BYTES, 1)
            if not fds:
                return
            with contextlib.suppress(ImportError):  # here once, and not in every fork
                importlib.import_module(module.decode().strip())
            with socket.socket(fileno=fds[0]) as connection:
                if os.fork() == 0:
                    control.close()
                    _serve(connection, tester)


def _serve(connection: socket.socket, tester: GrammarTester) -> NoReturn:
    """Build one grammar in a fork, and exit when that is done or the parent hangs up."""

    def send(message: dict[str, Any]) -> None:
        connection.sendall(json.dumps(message).encode() + b"\n")

    def work(request: BuildRequest) -> NoReturn:
        try:
            send(_outcome(request, tester, send))
        finally:
            os._exit(0)

    try:
        connection.setblocking(True)
        send({})  # tells the parent that this process did start
        request: BuildRequest = pickle.load(connection.makefile("rb"))
        _limit_resources(request)
        threading.Thread(target=work, args=[request]).start()
        connection.recv(1)  # returns when the parent hangs up, or dies
    finally:
        os._exit(0)


def _limit_resources(request: BuildRequest) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # hides what Rust prints when it crashes
    os.nice(request.niceness)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    # Half the stack of a runner's threads, so that what passes here is safe there. With no limit
    # on the stack, glibc gives them 2 MiB.
    stack_bytes = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack_bytes = 2 << 20 if stack_bytes == resource.RLIM_INFINITY else min(stack_bytes, 8 << 20)
    threading.stack_size(stack_bytes // 2 // _STACK_UNIT_BYTES * _STACK_UNIT_BYTES)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the default action ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)


def _outcome(
    request: BuildRequest, tester: GrammarTester, send: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Return the last message: a grammar, a refusal, a bug, or nothing if a limit was hit."""
    try:
        return {"grammar": _build(pickle.loads(request.constraint), tester, send)}
    except BadRequestError as error:
        return {"refusal": {"message": error.message, "param": error.param, "code": error.code}}
    except (MemoryError, RecursionError):
        return {}
    except Exception:
        return {"bug": traceback.format_exc()}


def _build(
    constraint: Constraint, tester: GrammarTester, send: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    schemas, ignored = [], []
    for request_schema in constraint.schemas:
        send({"param": request_schema.param})
        schema, left_out = relax(request_schema, tester)
        schemas.append(schema)
        ignored += left_out
    patterns = []
    if constraint.pattern:
        send({"param": constraint.pattern.param})
        patterns.append(pattern_lark(constraint.pattern, tester))

    param = constraint.param
    send({"param": param})
    lark = constraint.write_lark(schemas, *patterns)
    began = time.process_time()
    error = tester.compile_error(lark)
    compile_seconds = time.process_time() - began
    if not error and len(schemas) >= MANY_PARTS:
        error = tester.structure_walk_error(lark)
    if error:
        raise refusal(reason_for(error), param)
    return {
        "lark": lark,
        "json_schema": styled_schema(schemas[0]) if constraint.is_plain_json else None,
        "param": param,
        "compile_seconds": compile_seconds,
        "mask_seconds": tester.mask_seconds,
        "ignored": ignored[:MAX_IGNORED],
    }
