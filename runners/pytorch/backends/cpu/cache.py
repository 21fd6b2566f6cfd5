"""Compile a function of ints to machine code, once per machine.

numba's own cache misses changes in a callee or a constant, and skips a folder that it cannot
write. Here a file's name is a digest of all that shapes the code, so no file is ever stale, and
one that cannot be read or written only costs a compile.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ...cache_folder import cache_folder
from ...model import PAGE_TOKENS
from .native import OPTIONS

logger = logging.getLogger("tokenline")
SOURCES = Path(__file__).parent


def kernel_folder() -> Path:
    chosen, name = os.environ.get("NUMBA_CACHE_DIR"), "tokenline-kernels"
    return Path(chosen) / name if chosen else cache_folder(name)


def cpu_features() -> set[str]:
    """The instructions that numba compiles for: the host's, unless NUMBA_CPU_NAME says less."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    found = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM lists few of an ARM host's features. It takes the rest from the core's name.
        found.add("neon")
        if name != "generic" and _multiarray_umath.__cpu_features__.get("ASIMDDP"):
            found.add("dotprod")
    return found


def fingerprint(sources: Path) -> str:
    target = cpu_target.target_context.codegen().magic_tuple()
    tools = sys.version, numba.__version__, llvmlite.__version__, os.environ.get("NUMBA_OPT")
    code = [path.read_bytes() for path in sorted(sources.glob("*.py"))]
    return hashlib.sha256(repr((__name__, target, tools, code, PAGE_TOKENS)).encode()).hexdigest()[
        :24
    ]


# Taken at import, so that it describes the code in memory even if the files change later.
FINGERPRINT = fingerprint(SOURCES)


class _CacheFile:
    """The two methods that numba asks of a cache. The file is a checksum, then a pickle."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, _: Any, context: Any) -> Any:
        try:
            content = self._path.read_bytes()
        except OSError:
            return None
        if content[:32] != hashlib.sha256(content[32:]).digest():
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(content[32:]))

    def save_overload(self, _: Any, result: Any) -> None:
        content = numba.core.serialize.dumps(result._reduce())
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o755)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(self._path)
        except OSError as error:
            _warn_once(self._path.parent, error.strerror)
            with contextlib.suppress(OSError):
                draft.unlink()


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("Kernels cannot be cached in %s (%s), so each start compiles.", folder, reason)


@functools.cache
def compiled(function: Callable[..., None], keeps_order: bool = False) -> Any:
    """A C function, with `.address` and `.ctypes`. Variants of a closure need their own names."""
    signature = (numba.int64,) * function.__code__.co_argcount, numba.void
    options = {**OPTIONS, "fastmath": False} if keeps_order else OPTIONS
    native: Any = CFunc(function, signature, locals={}, options=dict(options))
    name = f"{function.__qualname__}-{FINGERPRINT}"
    if (sources := Path(function.__code__.co_filename).parent) != SOURCES:
        name += f"-{fingerprint(sources)}"  # a kernel of another package depends on that one too
    native._cache = _CacheFile(kernel_folder() / f"{name}.bin")
    native.compile()
    return native
