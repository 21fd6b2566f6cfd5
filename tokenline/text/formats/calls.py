"""Collects a reply's tool calls, and parses the parts that many formats share.

A call is held back until it is complete and well formed, so that what merely looks like a call can
still be sent as text. Long arguments are the exception: they stream, and after that the call cannot
be taken back.

Each `read_` method returns whether it found what it looked for. If not, the text that it took stays
with the reader, for the caller to release.
"""

import json
import math
import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby

from tokenline.events import ToolCallDelta
from tokenline.text.constraint import Schema
from tokenline.text.formats import values
from tokenline.text.formats.argument_types import ArgumentType
from tokenline.text.formats.reader import SPACE, Parse, Reader, strip_special

HELD_CHARS = 256  # of arguments, before they stream; with a grammar they stream at once
NAME = re.compile(r"[\w.:-]*")
_ESCAPE = re.compile(r"\\.")


def new_call_id() -> str:
    """Return nine random letters and digits, the only kind of id that Mistral's templates take."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def join_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """Merge deltas into one for each call that has new arguments."""
    calls = []
    for _, group in groupby(deltas, key=lambda delta: delta.index):
        parts = list(group)
        if arguments := "".join(part.arguments for part in parts):
            calls.append(replace(parts[0], arguments=arguments))
    return calls


class _HoldBackBuffer:
    """Holds text back until there is more than `limit` of it, and from then on passes it all on."""

    def __init__(self, limit: float, pass_on: values.Write) -> None:
        self._room_chars = limit
        self._pass_on = pass_on
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def is_streaming(self) -> bool:
        return self._room_chars < 0

    def write(self, part: str) -> None:
        self._parts.append(part)
        self._room_chars -= len(part)
        if self.is_streaming:
            self._pass_on(self.text)
            self._parts.clear()


class CallReader:
    """Collects the tool calls of one reply. A format parses its tags, and reports its calls here.

    `is_enforced` says that a grammar allows only valid calls, so nothing needs to be held back.
    """

    def __init__(
        self, reader: Reader, tools: Mapping[str, Schema], *, is_enforced: bool, only_one: bool
    ) -> None:
        self.reader = reader
        self.tools = tools  # each tool's parameters, by its name
        self.is_enforced = is_enforced
        self._held_chars = 0 if is_enforced else HELD_CHARS
        self._only_one = only_one
        self._streaming: ToolCallDelta | None = None
        self._num_begun = 0
        self.num_complete = 0
        self._deltas: list[ToolCallDelta] = []

    @property
    def is_full(self) -> bool:
        """Whether the request allows no further call."""
        return self._only_one and self.num_complete > 0

    @property
    def is_streaming(self) -> bool:
        return self._streaming is not None

    def drain(self) -> list[ToolCallDelta]:
        """Return what is new since the last drain, as one delta for each call."""
        calls, self._deltas = join_calls(self._deltas), []
        return calls

    def argument_types(self, name: str) -> ArgumentType:
        return ArgumentType(self.tools.get(name, {}))

    def read_name(self) -> Parse[str]:
        """Read a tool's name. It need not be on offer: the client can tell the model that."""
        yield from self.reader.take_while(SPACE)
        return (yield from self.reader.take_while(NAME))

    def add(self, name: str, arguments: str) -> bool:
        """Complete a call with `arguments`, or with the rest of them if it is streaming."""
        if not self.is_full:
            self._send(name, arguments)
            self.num_complete += 1
        self._streaming = None
        return True

    def add_members(self, name: str, members: Mapping[str, str]) -> bool:
        """Complete a call, given the JSON of each argument."""
        pairs = (f"{values.quoted(key)}: {value}" for key, value in members.items())
        return self.add(name, f"{{{', '.join(pairs)}}}")

    def skip_closers(self, *tags: str) -> Parse[bool]:
        """Drop the tags that follow a complete call, if they are there. Models often omit them."""
        for tag in tags:
            if not self.is_full and (yield from self.reader.accept_after_space(tag)):
                self.reader.release()
        return True

    def read_section(
        self, begin: str, read_call: Callable[[], Parse[bool]], end: str
    ) -> Parse[bool]:
        """Read one call or more, each after `begin`, and then `end`."""
        found = False
        while not self.is_full and (yield from self.reader.accept_after_space(begin)):
            if not (found := (yield from read_call())):
                return False
        return found and (yield from self.skip_closers(end))

    def read_value_through(self, closer: str, *, is_json: bool) -> Parse[str | None]:
        """Read through `closer`, and return the text before it, or None if it never comes.

        A grammar cannot keep `closer` out of the strings of a JSON value. So under a grammar, one
        that follows an odd number of quotes is part of the value.
        """
        parts, num_quotes = [], 0
        while (part := (yield from self.reader.take_through(closer))) is not None:
            parts.append(part)
            num_quotes += _ESCAPE.sub("", part).count('"')
            is_nested = parts[0].startswith(("{", "[", "\n{", "\n["))
            if not (self.is_enforced and is_json and is_nested and num_quotes % 2):
                return closer.join(parts)
        return None

    def read_arguments(self, name: str) -> Parse[bool]:
        """Read an object as the arguments of `name`, and complete the call with it."""
        rest = yield from self.read_arguments_object(name)
        return rest is not None and self.add(name, rest)

    def read_arguments_object(self, name: str) -> Parse[str | None]:
        """Read an object, and return the JSON that has not streamed, or None if it breaks off."""
        if not name or not (yield from self.reader.accept_after_space("{")):
            return None
        held = _HoldBackBuffer(self._held_chars, lambda text: self._send(name, text))
        write = held.write
        write("{")
        types = self.argument_types(name)
        is_first = True
        while key := (yield from values.scan_to_next_value(self.reader, write, "{", is_first)):
            if key == "}":
                return held.text
            if not (yield from self._read_argument(types.member(json.loads(key)), write)):
                break
            is_first = False
        self._streaming = None
        return None

    def _read_argument(self, value_type: ArgumentType, write: values.Write) -> Parse[bool]:
        """Read one value. Hold it back to coerce its type, unless it is long and already fits."""
        start = yield from self.reader.looking_at("{", "[", *values.QUOTES)
        kind = {"{": "object", "[": "array"}.get(start, "string")
        may_stream = bool(start) and value_type.takes(kind)
        if self.is_enforced or (may_stream and kind == "string"):
            return (yield from values.scan_value(self.reader, write))
        held = _HoldBackBuffer(HELD_CHARS if may_stream else math.inf, write)
        is_whole = yield from values.scan_value(self.reader, held.write)
        write(value_type.from_json(held.text) if is_whole and not held.is_streaming else held.text)
        return is_whole

    def _send(self, name: str, arguments: str) -> None:
        if self._streaming is None:
            self._streaming = ToolCallDelta(self._num_begun, new_call_id(), name, "")
            self._num_begun += 1
        self._deltas.append(replace(self._streaming, arguments=strip_special(arguments)))
        self.reader.release()
