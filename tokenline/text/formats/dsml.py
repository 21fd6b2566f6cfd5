"""DeepSeek V3.2 and V4: a block of calls, each of the form

    <｜DSML｜invoke name="f">
    <｜DSML｜parameter name="key" string="true">text</｜DSML｜parameter>
    </｜DSML｜invoke>

A value with `string="false"` is JSON. The releases differ in how they spell the tags.
"""

from tokenline.text.constraint import Schema
from tokenline.text.formats.bare_values import (
    bare_string,
    key_grammar,
    members_grammar,
    strings_and_others,
)
from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import GAP, Lark, either, literal, repeated, without
from tokenline.text.formats.reader import SPACE, Parse
from tokenline.text.formats.schemas import NeedsJsonError, ToolSchema
from tokenline.text.formats.values import quoted, to_json

AS_STRING, AS_JSON = '" string="true">', '" string="false">'


class Dsml(CallFormat):
    """DeepSeek's XML-like calls. Each tag starts with `prefix`, and `block` names the outer one."""

    def __init__(self, prefix: str, block: str) -> None:
        self.openers = (f"<{prefix}{block}>",)
        self.signature = self.openers[0]
        self._block_end = f"</{prefix}{block}>"
        self._invoke, self._invoke_end = f'<{prefix}invoke name="', f"</{prefix}invoke>"
        self._parameter, self._parameter_end = f'<{prefix}parameter name="', f"</{prefix}parameter>"

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        return (
            yield from calls.read_section(
                self._invoke, lambda: self._read_call(calls), self._block_end
            )
        )

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f"""{literal(name + '">')} {self._arguments_grammar(lark, schema)}"""
            for name, schema in allowed.tools.items()
        )
        call = lark.rule(
            f"{GAP} {lark.tag(self._invoke)} {call} {GAP} {lark.tag(self._invoke_end)}"
        )
        return f"{repeated(call, '', allowed.several)} {GAP} {lark.tag(self._block_end)}"

    def _read_call(self, calls: CallReader) -> Parse[bool]:
        reader, members = calls.reader, {}
        name = yield from calls.read_name()
        if not name or not (yield from reader.accept('">')):
            return False
        yield from reader.take_while(SPACE)
        if (yield from reader.looking_at("{")):
            return (yield from calls.read_arguments(name)) and (
                yield from calls.skip_closers(self._invoke_end)
            )
        parameters = calls.argument_types(name)
        while (yield from reader.accept_after_space(self._parameter)):
            key = yield from reader.take_until('"')
            kind = yield from reader.accept(AS_STRING, AS_JSON)
            if not kind:
                return False
            text = yield from calls.read_value_through(self._parameter_end, is_json=kind == AS_JSON)
            if text is None:
                return False
            value = (kind == AS_JSON and to_json(text)) or quoted(text)
            members[key] = parameters.member(key).from_json(value)
        is_closed = yield from reader.accept(self._invoke_end)
        return bool(is_closed) and calls.add_members(name, members)

    def _arguments_grammar(self, lark: Lark, schema: Schema) -> str:
        tool, end = ToolSchema(schema), self._parameter_end
        try:
            pieces = []
            for member in tool.members(schema):
                strings, others = strings_and_others(tool, member.schema)
                options = []
                if strings:
                    text = without(either(map(bare_string, strings)), end)
                    options.append(f"{literal(AS_STRING)} {lark.until(text, end)}")
                if others:
                    value = lark.json(tool.standalone(others))
                    options.append(f"{literal(AS_JSON)} {value} {lark.tag(end)}")
                key = f"{GAP} {lark.tag(self._parameter)} {key_grammar(member)}"
                pieces.append((member, f"{key} {either(options)}"))
        except NeedsJsonError:
            return f"{GAP} {lark.json(schema)}"
        return members_grammar(lark, pieces)
