"""Reads a value as models write it, and passes it on as valid JSON.

JSON comes out as it went in. Also read are Python's spellings (`'text'`, `True`, `None`), Gemma's
(bare keys, `<|"|>text<|"|>`), and the usual slips: a raw line feed or a lone backslash in a string,
and a comma before a closing bracket.
"""

import json
import re
from collections.abc import Callable

from tokenline.text.formats.reader import Parse, Reader, parse_whole, strip_special

Write = Callable[[str], object]

GEMMA_QUOTE = '<|"|>'
QUOTES = ('"', "'", GEMMA_QUOTE)
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[\w.$@/ -]*")
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_HEX_DIGIT = re.compile(r"[0-9a-fA-F]?")
_PLAIN_CHARS = re.compile(r"""[^"'\\]*""")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def to_json(text: str) -> str | None:
    """Return `text` as JSON, or None if it is not exactly one value."""
    reader = Reader(text.strip())
    value = parse_whole(read_value(reader))
    return None if parse_whole(reader.peek()) else value


def read_value(reader: Reader) -> Parse[str | None]:
    """Read one whole value as JSON, or return None if it breaks off."""
    parts: list[str] = []
    return "".join(parts) if (yield from scan_value(reader, parts.append)) else None


def scan_value(reader: Reader, write: Write) -> Parse[bool]:
    """Write one value in parts as it arrives, and return whether it was complete."""
    open_brackets: list[str] = []  # no recursion, so that any depth is safe
    while True:
        bracket = yield from reader.accept(*_CLOSERS)
        is_first = bool(bracket)
        if bracket:
            write(bracket)
            open_brackets.append(bracket)
        elif not (yield from _scan_scalar(reader, write)):
            return False
        while open_brackets:
            key = yield from scan_to_next_value(reader, write, open_brackets[-1], is_first)
            if key is None:
                return False
            if key != _CLOSERS[open_brackets[-1]]:
                break
            open_brackets.pop()
            is_first = False
        else:
            return True


def scan_to_next_value(
    reader: Reader, write: Write, bracket: str, is_first: bool
) -> Parse[str | None]:
    """Write what stands between two values of the object or list that `bracket` opened.

    Return the next key as JSON ("" in a list), or the closing bracket, or None for an error.
    """
    gap = yield from reader.take_while(_JSON_SPACE)
    comma = "" if is_first else (yield from reader.accept(","))
    gap += comma + (yield from reader.take_while(_JSON_SPACE))
    if closer := (yield from reader.accept(_CLOSERS[bracket])):
        write(gap.replace(",", "") + closer)
        return closer
    if not (is_first or comma):
        return None
    key = ""
    if bracket == "{":
        if (yield from reader.looking_at(*QUOTES)):
            key = (yield from read_value(reader)) or ""
        elif name := (yield from reader.take_while(_BARE_KEY)).strip():
            key = quoted(name)
        if not key or not (yield from reader.accept_after_space(":")):
            return None
        gap += f"{key}:{(yield from reader.take_while(_JSON_SPACE))}"
    write(gap)
    return key


def _scan_scalar(reader: Reader, write: Write) -> Parse[bool]:
    if quote := (yield from reader.accept(*QUOTES)):
        write('"')
        if quote == GEMMA_QUOTE:
            yield from reader.take_until(quote, on_part=lambda part: write(_escaped(part)))
        else:
            yield from _scan_string(reader, write, quote)
        if is_closed := bool((yield from reader.accept(quote))):
            write('"')
        return is_closed
    word = yield from reader.take_while(_WORD)
    value = word if re.fullmatch(NUMBER, word) else KEYWORDS.get(word.lower())
    if value:
        write(value)
    return bool(value)


def _scan_string(reader: Reader, write: Write, quote: str) -> Parse[None]:
    while (char := (yield from reader.peek())) and char != quote:
        if char == "\\":
            reader.take()
            write((yield from _escape_sequence(reader)))
        else:
            write(_escaped(reader.take() + reader.take_available(_PLAIN_CHARS)))


def _escape_sequence(reader: Reader) -> Parse[str]:
    """Read what follows a backslash. If JSON has no such escape, the backslash is text."""
    yield from reader.peek()
    char = reader.take()
    if char == "u":
        for _ in range(4):
            yield from reader.peek()
            char += reader.take_available(_HEX_DIGIT)
    if len(char) == 5 or (len(char) == 1 and char in '"\\/bfnrt'):
        return f"\\{char}"
    return char if char == "'" else _escaped(f"\\{char}")


def _escaped(text: str) -> str:
    return quoted(strip_special(text))[1:-1]
