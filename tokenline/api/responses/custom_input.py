"""Takes a custom tool's text out of the JSON arguments that the model writes it in."""

import contextlib
import json
import re

from tokenline.api.responses.tools import CUSTOM_INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_MAX_OPENING_CHARS = 64
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_WHOLE = re.compile(
    r"""(?: [^"\\]+ | \\["\\/bfnrt]
        | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2}
                                          | (?= [^\\] | \\[^u] | \\u(?![dD][c-fC-F]).{4} ) )
        | \\u(?![dD][89abAB])[0-9a-fA-F]{4} )*+""",
    re.VERBOSE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class CustomInput:
    """Reads a custom tool's text out of its JSON arguments, piece by piece as they arrive."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._is_open = False
        self._is_held = False  # the string has ended, or the arguments have another shape

    def feed(self, arguments: str) -> str:
        self._unread.append(arguments)
        if self._is_held:
            return ""
        unread = "".join(self._unread)
        if not self._is_open:
            if not (opening := _OPENING.match(unread)):
                self._is_held = len(unread) > _MAX_OPENING_CHARS
                return ""
            self._is_open, unread = True, unread[opening.end() :]
        whole = _WHOLE.match(unread)
        assert whole
        rest = unread[whole.end() :]
        self._unread, self._is_held = [rest], rest.startswith('"')
        return _encodable(json.loads(f'"{whole[0]}"', strict=False))

    def finish(self) -> str:
        """What was held back. Models may name the parameter otherwise, or make up several."""
        if self._is_open:
            return ""
        arguments = "".join(self._unread)
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(arguments):
                case {"input": str(text)}:
                    return _encodable(text)
                case dict(members) if [*map(type, members.values())] == [str]:
                    return _encodable(*members.values())
        return arguments


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, and UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)
