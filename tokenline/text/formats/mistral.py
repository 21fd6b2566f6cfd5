"""Mistral: `[TOOL_CALLS]f[ARGS]{...}`, or in older models `[TOOL_CALLS][{"name": "f", ...}]`."""

from tokenline.text.formats import json_calls
from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import COMMA, GAP, Lark, either, literal, repeated
from tokenline.text.formats.reader import Parse

OPENER, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class MistralList(CallFormat):
    """The calls of older Mistral models: one JSON list of objects."""

    openers = (OPENER,)
    follows = ("{", "[")
    signature = '[TOOL_CALLS][{"name": "sample_tool"'

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        return (yield from json_calls.read_calls(calls, is_tagged=True))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = json_calls.call_grammar(lark, allowed.tools)
        return f'{GAP} "[" {repeated(call, COMMA, allowed.several)} "]"'


class Mistral(CallFormat):
    """The calls of newer Mistral models: a name and JSON arguments after each tag."""

    openers = (OPENER,)
    tags = (CALL_ID, ARGUMENTS)
    signature = "[TOOL_CALLS]sample_tool["

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        name = yield from calls.read_name()
        if (yield from calls.reader.accept_after_space(CALL_ID)):
            yield from calls.read_name()
        yield from calls.reader.accept_after_space(ARGUMENTS)
        return (yield from calls.read_arguments(name))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        middle = f"({lark.tag(CALL_ID)} /[A-Za-z0-9]{{9}}/)? {lark.tag(ARGUMENTS)}"
        call = either(
            f"{literal(name)} {middle} {lark.json(schema)}"
            for name, schema in allowed.tools.items()
        )
        return repeated(lark.rule(call), lark.tag(OPENER), allowed.several)
