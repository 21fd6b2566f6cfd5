"""Llama 3: `{"name": "f", "parameters": {...}}`, opening the answer or after the python tag.

A model whose format is unknown is made to write this too, with the key `arguments`.
"""

from tokenline.text.formats import json_calls
from tokenline.text.formats.base import AllowedCalls, UntaggedFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import COMMA, GAP, Lark, either, literal, repeated
from tokenline.text.formats.reader import Parse
from tokenline.text.formats.values import quoted

_TYPE = f"{literal(quoted('type'))} {json_calls.COLON} {literal(quoted('function'))} {COMMA}"


class BareJson(UntaggedFormat):
    """Calls that are JSON objects with no tag around them."""

    openers = ("", "<|python_tag|>")
    follows = ("{", "[")

    def __init__(self, arguments_key: str) -> None:
        self._arguments_key = arguments_key
        self.signature = f'{{"name": "sample_tool", "{arguments_key}"'

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        if not calls.is_enforced:
            return (yield from json_calls.read_calls(calls, is_tagged=bool(opener)))
        # Text or a JSON answer may look much like a call, and no grammar has checked it as one.
        while (name := (yield from self._read_head(calls))) and (
            yield from calls.read_arguments(name)
        ):
            yield from calls.skip_closers("}")
            if calls.is_full or not (yield from calls.reader.accept(";")):
                return True
        return False

    def head(self, name: str) -> str:
        key = f"{literal(quoted(self._arguments_key))} {json_calls.COLON}"
        return f'"{{" ({_TYPE})? {json_calls.name_grammar(name)} {COMMA} {key}'

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        options = []
        for name, schema in allowed.tools.items():
            head = self.head(name)
            if allowed.beside_text:  # the lexer decides between the two only once
                head = lark.terminal(f"{GAP} {head}")
            options.append(f'{head} {lark.json(schema)} "}}"')
        return repeated(lark.rule(either(options)), '"; "', allowed.several)

    def _read_head(self, calls: CallReader) -> Parse[str]:
        """Return the tool's name, if what comes next is exactly what `head` allows."""
        reader = calls.reader

        def member(key: str, *options: str) -> Parse[str]:
            if not (yield from reader.accept(f"{quoted(key)}: ", f"{quoted(key)}:")):
                return ""
            ends = [quoted(option) + comma for option in options for comma in (", ", ",")]
            return (yield from reader.accept(*ends)).rstrip(", ").strip('"')

        if not (yield from reader.accept_after_space("{")):
            return ""
        if (yield from reader.looking_at('"type"')) and not (yield from member("type", "function")):
            return ""
        name = yield from member("name", *calls.tools)
        return (
            name if name and (yield from reader.accept(f"{quoted(self._arguments_key)}:")) else ""
        )
