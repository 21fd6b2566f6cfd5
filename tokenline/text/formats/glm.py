"""GLM-4.5 and later: `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

GLM-4 opens its answer with the tool's name, a line feed and JSON.
"""

from tokenline.text.constraint import Schema
from tokenline.text.formats.bare_values import bare_value, key_grammar, members_grammar
from tokenline.text.formats.base import AllowedCalls, CallFormat, UntaggedFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.hermes import CLOSER, OPENER
from tokenline.text.formats.lark import GAP, Lark, either, literal, repeated
from tokenline.text.formats.reader import Parse
from tokenline.text.formats.schemas import NeedsJsonError, ToolSchema

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(CallFormat):
    """The calls of GLM-4.5 and later, which have tags around each key and each value."""

    openers = (OPENER,)
    tags = (CLOSER, KEY, KEY_END, VALUE, VALUE_END)
    signature = "<tool_call>sample_tool<arg_key>"

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        reader, members = calls.reader, {}
        if not (name := (yield from calls.read_name())):
            return False
        if (yield from reader.looking_at("{", "\n{")):
            return (yield from calls.read_arguments(name)) and (
                yield from calls.skip_closers(CLOSER)
            )
        parameters = calls.argument_types(name)
        while (yield from reader.accept_after_space(KEY)):
            key = yield from reader.take_through(KEY_END)
            if key is None or not (yield from reader.accept_after_space(VALUE)):
                return False
            is_json = not parameters.member(key).takes("string")
            if (value := (yield from calls.read_value_through(VALUE_END, is_json=is_json))) is None:
                return False
            members[key] = parameters.member(key).from_text(value)
        return bool((yield from reader.accept(CLOSER))) and calls.add_members(name, members)

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f"{literal(name)} {_arguments_grammar(lark, schema)}"
            for name, schema in allowed.tools.items()
        )
        call = lark.rule(f'{call} "\\n"? {lark.tag(CLOSER)}')
        return repeated(call, f"{GAP} {lark.tag(OPENER)}", allowed.several)


class Glm4(UntaggedFormat):
    """GLM-4's calls: the tool's name on a line of its own, and then JSON."""

    openers = ("", "<|assistant|>")
    signature = '<|assistant|>sample_tool{"key"'

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        head = yield from calls.reader.accept(*(f"{name}\n" for name in calls.tools))
        return (yield from calls.read_arguments(head.strip()))

    def head(self, name: str) -> str:
        return literal(f"{name}\n")

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f"{self.head(name)} {lark.json(schema)}" for name, schema in allowed.tools.items()
        )
        return repeated(lark.rule(call), lark.tag(self.openers[1]), allowed.several)


def _arguments_grammar(lark: Lark, schema: Schema) -> str:
    tool = ToolSchema(schema)
    before_key, before_value = f'"\\n"? {lark.tag(KEY)}', f'"\\n"? {lark.tag(VALUE)}'
    try:
        pieces = []
        for member in tool.members(schema):
            key = f"{before_key} {key_grammar(member)} {lark.tag(KEY_END)}"
            value = bare_value(lark, tool, member.schema, VALUE_END)
            pieces.append((member, f"{key} {before_value} {value}"))
    except NeedsJsonError:
        return lark.json(schema)
    return members_grammar(lark, pieces)
