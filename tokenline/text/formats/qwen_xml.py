"""Qwen3-Coder, Qwen3.5 and Nemotron, with each tag and value on a line of its own:

    <tool_call><function=f><parameter=key>value</parameter></function></tool_call>

The outer tags are often left out. Llama 3.1's `<function=f>{...}</function>` is read here too.
"""

from tokenline.text.constraint import Schema
from tokenline.text.formats.bare_values import bare_value, key_grammar, members_grammar
from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.hermes import CLOSER, OPENER
from tokenline.text.formats.lark import GAP, Lark, either, literal, repeated
from tokenline.text.formats.reader import SPACE, Parse
from tokenline.text.formats.schemas import NeedsJsonError, ToolSchema

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"


class QwenXml(CallFormat):
    """Calls with a tag for the function and one for each parameter, whose value is bare text."""

    openers = (OPENER, FUNCTION)
    follows = (FUNCTION,)
    tags = (CLOSER,)
    signature = "<function=sample_tool><parameter="

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        reader = calls.reader
        if opener == OPENER:
            yield from reader.accept(FUNCTION)
        name = yield from calls.read_name()
        if not name or not (yield from reader.accept(">")):
            return False
        yield from reader.take_while(SPACE)
        if (yield from reader.looking_at("{")):
            found = yield from calls.read_arguments(name)
            return found and (yield from calls.skip_closers(FUNCTION_END, CLOSER))
        members, parameters = {}, calls.argument_types(name)
        while (yield from reader.accept_after_space(PARAMETER)):
            if (key := (yield from reader.take_through(">"))) is None:
                return False
            is_json = not parameters.member(key).takes("string")
            if (
                value := (yield from calls.read_value_through(PARAMETER_END, is_json=is_json))
            ) is None:
                return False
            text = value.removeprefix("\n").removesuffix("\n")
            members[key] = parameters.member(key).from_text(text)
        if not (yield from reader.accept(FUNCTION_END)):
            return False
        return calls.add_members(name, members) and (yield from calls.skip_closers(CLOSER))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f'{literal(name + ">")} "\\n" {_arguments_grammar(lark, schema)}'
            for name, schema in allowed.tools.items()
        )
        call = lark.rule(f'{call} {literal(FUNCTION_END)} "\\n" {lark.tag(CLOSER)}')
        start = f'"\\n" {literal(FUNCTION)}'
        rest = repeated(call, f"{GAP} {lark.tag(OPENER)} {start}", allowed.several)
        return f"{start} {rest}" if opener == OPENER else rest


def _arguments_grammar(lark: Lark, schema: Schema) -> str:
    tool = ToolSchema(schema)
    try:
        pieces = []
        for member in tool.members(schema):
            key = f'{literal(PARAMETER)} {key_grammar(member)} ">\\n"'
            value = bare_value(lark, tool, member.schema, f"\n{PARAMETER_END}")
            pieces.append((member, f'{key} {value} "\\n"'))
    except NeedsJsonError:
        return f'{lark.json(schema)} "\\n"'
    return members_grammar(lark, pieces)
