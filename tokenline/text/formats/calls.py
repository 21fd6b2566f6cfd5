"""Reads tool calls, in the formats that models write them in.

A call counts only if it names a tool on offer. It is held until it is whole and well formed, so
that what merely looks like a call can still be sent as text. Long arguments are the exception:
they stream, and from then on the call stands.

Each method that reads returns whether it found what it was after. If not, the text that it took
stays with the reader, for the caller to release.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tokenline.events import ToolCallDelta
from tokenline.text.formats.reader import SPACE, Parse, Reader, without_marks

OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=", "<|assistant|>")
HELD_CHARS = 256  # of arguments that no grammar vouches for

_WORD = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w.,:+-]*")
_NOT_JSON = object()


def new_call_id() -> str:
    """Nine letters and digits: Mistral's templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class CallReader:
    def __init__(
        self, reader: Reader, tools: Mapping[str, Any], *, held_chars: int, only_one: bool
    ) -> None:
        self._reader = reader
        self._tools = tools  # each name's parameters
        self._held_chars = held_chars
        self._only_one = only_one
        self._streaming: ToolCallDelta | None = None
        self._num_begun = 0
        self.num_whole = 0
        self.deltas: list[ToolCallDelta] = []  # for the caller to take

    @property
    def is_full(self) -> bool:
        return self._only_one and self.num_whole > 0

    def untagged(self) -> Parse[bool]:
        """JSON alone (Llama 3, and calls under a grammar), or a name and JSON (GLM-4)."""
        reader = self._reader
        yield from reader.take_all(SPACE)
        if (yield from reader.sees("{", "[")) and not (yield from reader.sees(*OPENERS)):
            return (yield from self._json_calls())
        name = yield from self._name()
        if not name or not (yield from reader.accept("\n")):
            return False
        return (yield from self._arguments(name))

    def tagged(self) -> Parse[bool]:
        """The calls that one of `OPENERS` begins."""
        reader = self._reader
        opener = yield from reader.accept(*OPENERS)
        if opener in ("<|python_tag|>", "<|assistant|>"):
            return (yield from self.untagged())
        if opener == "<function=":
            return (yield from self._function())
        if (yield from self._next("<function=")):
            found = yield from self._function()
        elif (yield from reader.sees("{", "[")) and not (yield from reader.sees(*OPENERS)):
            found = yield from self._json_calls()
        else:
            found = yield from self._named()
        if found and not self.is_full and (yield from self._next("</tool_call>")):
            reader.release()
        return found

    def _next(self, *words: str) -> Parse[str]:
        yield from self._reader.take_all(SPACE)
        return (yield from self._reader.accept(*words))

    def _name(self) -> Parse[str]:
        return (yield from self._reader.accept(*sorted(self._tools, key=len, reverse=True)))

    def _json_calls(self) -> Parse[bool]:
        """Objects split by commas or semicolons, in brackets or not."""
        in_list = yield from self._next("[")
        while (yield from self._json_call()):
            if self.is_full:
                return True
            if not (yield from self._next(",", ";")) and not (yield from self._reader.sees("{")):
                if in_list and (yield from self._reader.accept("]")):
                    self._reader.release()
                return True
        return False

    def _json_call(self) -> Parse[bool]:
        """`{"name": ..., "arguments": ...}`, with the keys in any order."""
        if not (yield from self._next("{")):
            return False
        name, arguments, is_sent = "", "{}", False
        keys = ['"name"', '"arguments"', '"parameters"', '"id"', '"type"']
        while (key := (yield from self._next(*keys))) and (yield from self._next(":")):
            keys.remove(key)
            is_arguments = key in ('"arguments"', '"parameters"')
            if is_arguments:
                keys = [other for other in keys if other not in ('"arguments"', '"parameters"')]
            text = yield from self._value(name if is_arguments else "")
            if text is None:
                return False
            if self._streaming:
                is_sent = self._end_call(name, "")
            elif is_arguments:
                arguments = _as_arguments(text)
            elif key == '"name"':
                name = value if isinstance(value := _parsed(text), str) else ""
                if name not in self._tools:
                    return False
            if (yield from self._next("}")):
                if is_sent:
                    self._reader.release()
                return is_sent or bool(name and arguments and self._end_call(name, arguments))
            if not (yield from self._reader.accept(",")):
                break
        return False

    def _arguments(self, name: str) -> Parse[bool]:
        """A JSON object that is the arguments of `name`."""
        yield from self._reader.take_all(SPACE)
        if not (yield from self._reader.sees("{")) or not (text := (yield from self._value(name))):
            return False
        if self._streaming:
            return self._end_call(name, "")
        return bool(_as_arguments(text)) and self._end_call(name, text)

    def _function(self) -> Parse[bool]:
        """After `<function=`: JSON (Llama 3.1), or parameters in tags (Qwen3-Coder)."""
        name = yield from self._name()
        if not name or not (yield from self._reader.accept(">")):
            return False
        yield from self._reader.take_all(SPACE)
        if (yield from self._reader.sees("{")):
            found = yield from self._arguments(name)
            if found and not self.is_full and (yield from self._next("</function>")):
                self._reader.release()
            return found
        tags = ("<parameter=", ">", "", "</parameter>")
        return (yield from self._tagged_arguments(name, tags, "</function>"))

    def _named(self) -> Parse[bool]:
        """A name, then `[ARGS]` and JSON (newer Mistral), or keys and values in tags (GLM-4.5)."""
        name = yield from self._name()
        if not name:
            return False
        if (yield from self._next("[CALL_ID]")):
            yield from self._reader.take_all(_WORD)
        if (yield from self._next("[ARGS]")) or (yield from self._reader.sees("{")):
            return (yield from self._arguments(name))
        tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
        return (yield from self._tagged_arguments(name, tags, "</tool_call>"))

    def _tagged_arguments(self, name: str, tags: tuple[str, ...], end: str) -> Parse[bool]:
        key_start, key_end, value_start, value_end = tags
        reader, members = self._reader, []
        while (yield from self._next(key_start)):
            key = yield from reader.take_until(key_end)
            yield from reader.accept(key_end)
            if value_start and not (yield from self._next(value_start)):
                return False
            value = yield from reader.take_until(value_end)
            yield from reader.accept(value_end)
            if not value_start:  # such a value stands on lines of its own
                value = value.removeprefix("\n").removesuffix("\n")
            if _takes_string(self._tools[name], key) or _parsed(value) is _NOT_JSON:
                value = json.dumps(value, ensure_ascii=False)
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
        is_closed = yield from reader.accept(end)
        return bool(is_closed) and self._end_call(name, f"{{{', '.join(members)}}}")

    def _value(self, name: str) -> Parse[str | None]:
        """One JSON value, or None if it breaks off. A long object streams as a call of `name`."""
        yield from self._reader.take_all(SPACE)
        first = yield from self._reader.peek()
        if first not in ("{", "[", '"'):
            return (yield from self._reader.take_all(_WORD)) or None
        parts: list[str] = []
        length = 0

        def keep(part: str) -> None:
            nonlocal length
            parts.append(without_marks(part))
            length += len(parts[-1])
            if self._streaming:
                self._send(name, parts[-1])
            elif name and first == "{" and length > self._held_chars:
                self._send(name, "".join(parts))

        if (yield from _scan_json(self._reader, keep)):
            return "".join(parts)
        self._streaming = None
        return None

    def _send(self, name: str, arguments: str) -> None:
        if self._streaming is None:
            self._streaming = ToolCallDelta(self._num_begun, new_call_id(), name, "")
            self._num_begun += 1
        self.deltas.append(replace(self._streaming, arguments=arguments))
        self._reader.release()

    def _end_call(self, name: str, arguments: str) -> bool:
        self._send(name, arguments)
        self._streaming = None
        self.num_whole += 1
        return True


def _scan_json(reader: Reader, keep: Callable[[str], None]) -> Parse[bool]:
    """Takes a string, list or object up to its end. It counts depth, so nesting costs no stack."""
    depth, in_string = 0, False
    while char := (yield from reader.peek()):
        if run := reader.take_ready(_IN_STRING if in_string else _BETWEEN_STRINGS):
            keep(run)
            continue
        if not in_string and char not in '"{}[]':
            return False
        keep(reader.take())
        if char == "\\":
            yield from reader.peek()
            keep(reader.take())
        in_string ^= char == '"'
        depth += (char in "{[") - (char in "}]")
        if depth == 0 and not in_string:
            return True
    return False


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _as_arguments(text: str) -> str:
    """The text of a JSON object, even from inside a string; nothing if `text` holds none."""
    value = _parsed(text)
    if isinstance(value, str):
        text = without_marks(value) or "{}"
        value = _parsed(text)
    return "{}" if value is None else text if isinstance(value, dict) else ""


def _takes_string(parameters: Any, key: str) -> bool:
    try:
        schema = parameters["properties"][key]
        return any("string" in option.get("type", "") for option in schema.get("anyOf", [schema]))
    except (LookupError, TypeError, AttributeError):
        return False
