"""Names the ignored fields of a request: to the client in a header, and once in the log."""

import logging
import re
from collections.abc import Iterable
from urllib.parse import quote

HEADER = "X-Tokenline-Ignored"
MORE = "..."
MAX_NAME_CHARS = 100
MAX_LIST_BYTES = 1024  # a header may hold two lists, and nginx takes 4 KiB of headers in all
MAX_LOGGED = 256

logger = logging.getLogger("tokenline")


def listed(paths: Iterable[str]) -> list[str]:
    """The first paths, percent-encoded, so that none can hold a comma or a line end."""
    names: list[str] = []
    size_bytes = 0
    for path in paths:
        if len(path) > MAX_NAME_CHARS:
            path = path[: MAX_NAME_CHARS // 2] + MORE + path[-MAX_NAME_CHARS // 2 :]
        name = quote(path, safe="[]/#$:", errors="replace") or '""'
        size_bytes += len(name) + len(", ")
        if names and size_bytes > MAX_LIST_BYTES:
            return [*names, MORE]
        names.append(name)
    return names


def without_indexes(path: str) -> str:
    return re.sub(r"\[\d+\]", "[]", path)


class IgnoredLog:
    """Logs each name the first time it is seen, up to a number that no client can raise."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        new = [n for n in dict.fromkeys(map(without_indexes, names)) if n not in self._seen]
        if new := [name for name in new if name != MORE][: MAX_LOGGED - len(self._seen)]:
            self._seen.update(new)
            last = " No more are logged." if len(self._seen) == MAX_LOGGED else ""
            logger.warning("Ignored in a request (see %s): %s.%s", HEADER, ", ".join(new), last)
