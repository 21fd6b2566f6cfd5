"""Calls in Python's syntax.

LFM2:   <|tool_call_start|>[f(key="text", flag=True), g()]<|tool_call_end|>
Olmo 3: <function_calls>f(key="text")\\ng()</function_calls>
"""

import re

from tokenline.request import Message
from tokenline.text.constraint import Schema
from tokenline.text.formats import json_calls, values
from tokenline.text.formats.bare_values import (
    bare_string,
    json_or_python,
    key_grammar,
    members_grammar,
    strings_and_others,
)
from tokenline.text.formats.base import AllowedCalls, PromptedFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import COMMA, Lark, either, literal, repeated
from tokenline.text.formats.reader import SPACE, Parse
from tokenline.text.formats.schemas import NeedsJsonError, ToolSchema

_KEY = re.compile(r"[\w.-]*")
_SINGLE_QUOTED = r"""/([^'\\]|\\['\\nrt])*/"""
_NEEDS_NO_ESCAPE = r"/[^'\\\n]*/"


class Pythonic(PromptedFormat):
    """Calls in Python's syntax between two tags: in one list, or else one on each line."""

    def __init__(self, opener: str, closer: str, *, in_list: bool) -> None:
        self.openers, self.tags = (opener,), (closer,)
        self._start, self._separator, self._end = ("[", ", ", "]") if in_list else ("", "\n", "")
        self.signature = f"{opener}{self._start}sample_tool("
        self.pattern = self.write([{"name": "function_name", "arguments": {"key": "value"}}])

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        reader = calls.reader
        yield from reader.take_while(SPACE)
        if (
            yield from reader.looking_at("{", "[{")
        ):  # LFM2 writes JSON if the system prompt says so
            found = yield from json_calls.read_calls(calls, is_tagged=True)
            return found and (yield from calls.skip_closers(*self.tags))
        yield from reader.accept("[")
        while (yield from _read_call(calls)):
            if not calls.is_full:
                yield from reader.accept_after_space(",")
                yield from reader.take_while(SPACE)
            if calls.is_full or not re.match(r"\w", (yield from reader.peek())):
                return (yield from calls.skip_closers("]", *self.tags))
        return False

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f'{literal(name + "(")} {_arguments_grammar(lark, schema)} ")"'
            for name, schema in allowed.tools.items()
        )
        listed = repeated(lark.rule(call), literal(self._separator), allowed.several)
        return f"{lark.tag(self._start)} {listed} {lark.tag(self._end + self.tags[0])}"

    def write(self, functions: list[Message]) -> str:
        listed = self._separator.join(map(_write_call, functions))
        return f"{self.openers[0]}{self._start}{listed}{self._end}{self.tags[0]}"


def _read_call(calls: CallReader) -> Parse[bool]:
    reader, members = calls.reader, {}
    name = yield from calls.read_name()
    if not name or not (yield from reader.accept("(")):
        return False
    if (yield from reader.looking_at("{")):
        return (yield from calls.read_arguments(name)) and (yield from calls.skip_closers(")"))
    parameters = calls.argument_types(name)
    while not (yield from reader.accept_after_space(")")):
        key = yield from reader.take_while(_KEY)
        if not key or not (yield from reader.accept_after_space("=")):
            return False
        yield from reader.take_while(SPACE)
        if (value := (yield from values.read_value(reader))) is None:
            return False
        members[key] = parameters.member(key).from_json(value)
        yield from reader.accept_after_space(",")
    return calls.add_members(name, members)


def _arguments_grammar(lark: Lark, schema: Schema) -> str:
    tool = ToolSchema(schema)
    try:
        pieces = []
        for member in tool.members(schema):
            strings, others = strings_and_others(tool, member.schema)
            options = [json_or_python(lark, tool, [*strings, *others])]
            options += (_in_single_quotes(lark, string) for string in strings)
            pieces.append((member, f'{key_grammar(member)} "=" {either(filter(None, options))}'))
    except NeedsJsonError:
        return lark.json(schema)
    return members_grammar(lark, pieces, COMMA)


def _in_single_quotes(lark: Lark, schema: Schema) -> str:
    """Return a terminal for a string in single quotes, or "" if only JSON can express it."""
    try:
        is_free = schema.keys() == {"type"}
        text = _SINGLE_QUOTED if is_free else f"({bare_string(schema)} & {_NEEDS_NO_ESCAPE})"
    except NeedsJsonError:
        return ""
    return lark.terminal(f'''"'" {text} "'"''')


def _write_call(function: Message) -> str:
    arguments = (
        f"{key}={values.quoted(value) if isinstance(value, str) else repr(value)}"
        for key, value in function["arguments"].items()
    )
    return f"{function['name']}({', '.join(arguments)})"
