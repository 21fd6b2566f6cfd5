"""Collects a reply's tool calls, and reads the parts that many formats share.

A call is held until it is whole and well formed, so that what merely looks like a call can still
be sent as text. Long arguments are the exception: they stream, and from then on the call stands.

Each method that reads returns whether it found what it was after. If not, the text that it took
stays with the reader, for the caller to release.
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
from tokenline.text.formats.reader import SPACE, Parse, Reader, without_marks

HELD_CHARS = 256  # of arguments that no grammar vouches for
NAME = re.compile(r"[\w.:-]*")
_ESCAPE = re.compile(r"\\.")


def new_call_id() -> str:
    """Nine letters and digits: Mistral's templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def join_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """One delta for each call that has new arguments."""
    calls = []
    for _, group in groupby(deltas, key=lambda delta: delta.index):
        parts = list(group)
        if arguments := "".join(part.arguments for part in parts):
            calls.append(replace(parts[0], arguments=arguments))
    return calls


class _Held:
    """Keeps text back until there is more than `limit` of it. From then on all of it passes."""

    def __init__(self, limit: float, pass_on: values.Write) -> None:
        self._room = limit
        self._pass_on = pass_on
        self._parts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._parts)

    @property
    def has_passed(self) -> bool:
        return self._room < 0

    def write(self, part: str) -> None:
        self._parts.append(part)
        self._room -= len(part)
        if self.has_passed:
            self._pass_on(self.text)
            self._parts.clear()


class CallReader:
    """The calls of one reply. A format reads its tags from `reader`, and reports calls here."""

    def __init__(
        self, reader: Reader, tools: Mapping[str, Schema], *, is_enforced: bool, only_one: bool
    ) -> None:
        self.reader = reader
        self.tools = tools  # each name's parameters
        self.is_enforced = is_enforced
        self._held_chars = 0 if is_enforced else HELD_CHARS
        self._only_one = only_one
        self._streaming: ToolCallDelta | None = None
        self._num_begun = 0
        self.num_whole = 0
        self._deltas: list[ToolCallDelta] = []

    @property
    def is_full(self) -> bool:
        return self._only_one and self.num_whole > 0

    @property
    def is_streaming(self) -> bool:
        return self._streaming is not None

    def drain(self) -> list[ToolCallDelta]:
        """What is new since the last time, as one delta for each call."""
        calls, self._deltas = join_calls(self._deltas), []
        return calls

    def parameters(self, name: str) -> ArgumentType:
        return ArgumentType(self.tools.get(name, {}))

    def name(self) -> Parse[str]:
        """Of any tool: if it is not on offer, the client can tell the model so."""
        yield from self.reader.take_all(SPACE)
        return (yield from self.reader.take_all(NAME))

    def add(self, name: str, arguments: str) -> bool:
        """Ends a call with `arguments`, or with the rest of them if it is streaming."""
        if not self.is_full:
            self._send(name, arguments)
            self.num_whole += 1
        self._streaming = None
        return True

    def add_members(self, name: str, members: Mapping[str, str]) -> bool:
        """Adds a call, given the JSON of each argument."""
        pairs = (f"{values.quoted(key)}: {value}" for key, value in members.items())
        return self.add(name, f"{{{', '.join(pairs)}}}")

    def close(self, *tags: str) -> Parse[bool]:
        """Drops the tags that follow a whole call. Models often leave them out."""
        for tag in tags:
            if not self.is_full and (yield from self.reader.accept_after_space(tag)):
                self.reader.release()
        return True

    def section(self, begin: str, read_call: Callable[[], Parse[bool]], end: str) -> Parse[bool]:
        """One call or more, each after `begin`, and then `end`."""
        found = False
        while not self.is_full and (yield from self.reader.accept_after_space(begin)):
            if not (found := (yield from read_call())):
                return False
        return found and (yield from self.close(end))

    def value_through(self, closer: str, *, is_json: bool) -> Parse[str | None]:
        """The text before `closer`, which a grammar cannot keep out of the strings in JSON."""
        parts, num_quotes = [], 0
        while (part := (yield from self.reader.take_through(closer))) is not None:
            parts.append(part)
            num_quotes += _ESCAPE.sub("", part).count('"')
            is_nested = parts[0].startswith(("{", "[", "\n{", "\n["))
            if not (self.is_enforced and is_json and is_nested and num_quotes % 2):
                return closer.join(parts)
        return None

    def arguments(self, name: str) -> Parse[bool]:
        """An object that is the arguments of `name`, and so ends the call."""
        rest = yield from self.arguments_object(name)
        return rest is not None and self.add(name, rest)

    def arguments_object(self, name: str) -> Parse[str | None]:
        """An object as JSON, or None if it breaks off. Nothing is left of one that streamed."""
        if not name or not (yield from self.reader.accept_after_space("{")):
            return None
        held = _Held(self._held_chars, lambda text: self._send(name, text))
        write = held.write
        write("{")
        parameters, is_first = self.parameters(name), True
        while key := (yield from values.scan_to_next_value(self.reader, write, "{", is_first)):
            if key == "}":
                return held.text
            if not (yield from self._argument(parameters.member(json.loads(key)), write)):
                break
            is_first = False
        self._streaming = None
        return None

    def _argument(self, expected: ArgumentType, write: values.Write) -> Parse[bool]:
        """One value. It is held to be given its type, unless it has that and may be long."""
        start = yield from self.reader.sees("{", "[", *values.QUOTES)
        kind = {"{": "object", "[": "array"}.get(start, "string")
        may_pass = bool(start) and expected.takes(kind)
        if self.is_enforced or (may_pass and kind == "string"):
            return (yield from values.scan_value(self.reader, write))
        held = _Held(HELD_CHARS if may_pass else math.inf, write)
        is_whole = yield from values.scan_value(self.reader, held.write)
        write(expected.from_json(held.text) if is_whole and not held.has_passed else held.text)
        return is_whole

    def _send(self, name: str, arguments: str) -> None:
        if self._streaming is None:
            self._streaming = ToolCallDelta(self._num_begun, new_call_id(), name, "")
            self._num_begun += 1
        self._deltas.append(replace(self._streaming, arguments=without_marks(arguments)))
        self.reader.release()
