"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

from typing import Any

from tokenline.text.constraint import Schema
from tokenline.text.formats.bare_values import (
    bare_string,
    json_or_python,
    key_grammar,
    members_grammar,
)
from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import COMMA, Lark, either, literal, repeated, without
from tokenline.text.formats.reader import Parse
from tokenline.text.formats.schemas import NeedsJsonError, ToolSchema
from tokenline.text.formats.values import GEMMA_QUOTE

OPENER, CLOSER = "<|tool_call>", "<tool_call|>"
_MAX_DEPTH = 32  # deeper values are written as JSON


class Gemma(CallFormat):
    """Gemma 4's calls, which have bare keys and a special token for quotes."""

    openers = (OPENER,)
    tags = (CLOSER, GEMMA_QUOTE)
    signature = "<|tool_call>call:sample_tool{"

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        yield from calls.reader.accept_after_space("call:")
        name = yield from calls.read_name()
        return (yield from calls.read_arguments(name)) and (yield from calls.skip_closers(CLOSER))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f"{literal('call:' + name)} {_ValueGrammar(lark, schema).value(schema)}"
            for name, schema in allowed.tools.items()
        )
        return repeated(lark.rule(f"{call} {lark.tag(CLOSER)}"), lark.tag(OPENER), allowed.several)


class _ValueGrammar:
    """Writes one tool's schema as a grammar in Gemma's syntax, with JSON where that cannot do."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self._lark = lark
        self._tool = ToolSchema(schema)
        self._rules: dict[int, str] = {}  # by the identity of a schema, which may hold itself

    def value(self, node: Any, depth: int = 0) -> str:
        if id(node) not in self._rules:
            name = self._rules[id(node)] = self._lark.declare()
            try:
                if depth > _MAX_DEPTH or not (choices := self._tool.choices(node)):
                    raise NeedsJsonError
                body = either([self._choice(choice, depth + 1) for choice in choices])
            except NeedsJsonError:
                body = self._lark.json(self._tool.standalone([node]))
            self._lark.define(name, body)
        return self._rules[id(node)]

    def _choice(self, schema: Schema, depth: int) -> str:
        lark = self._lark
        if schema["type"] == "string":
            text = without(bare_string(schema), GEMMA_QUOTE)
            return f"{lark.tag(GEMMA_QUOTE)} {lark.until(text, GEMMA_QUOTE)}"
        if schema["type"] == "object":
            # The template sorts keys, so the model writes them in that order.
            members = sorted(self._tool.members(schema), key=lambda each: (each.key or "").lower())
            pieces = [
                (member, f'{key_grammar(member)} ":" {self.value(member.schema, depth)}')
                for member in members
            ]
            return f'"{{" {members_grammar(lark, pieces, COMMA)} "}}"'
        if schema["type"] == "array":
            return f'"[" {self._items(schema, depth)} "]"'
        return json_or_python(lark, self._tool, [schema])

    def _items(self, schema: Schema, depth: int) -> str:
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        items = schema.get("items", True)
        if "prefixItems" in schema or "enum" in schema or most == 0 or isinstance(items, list):
            raise NeedsJsonError
        item = self.value(items, depth)
        fewest_more, most_more = max(fewest - 1, 0), "" if most is None else int(most) - 1
        count = f"{{{fewest_more},{most_more}}}"  # of the items after the first
        more = "" if most == 1 else f"({COMMA} {item}){count}"
        return f"({item} {more}){'' if fewest else '?'}"
