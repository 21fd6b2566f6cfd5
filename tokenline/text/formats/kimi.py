"""Kimi K2: a section of calls, each of the form

<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{...}<|tool_call_end|>
"""

import re

from tokenline.text.formats.base import AllowedCalls, CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import Lark, either, literal, repeated
from tokenline.text.formats.reader import Parse

SECTION, SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS, CALL_END = (
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
)


def call_id(name: str, number: int) -> str:
    """Return a call's id in the only form that the model knows, which holds the tool's name."""
    return f"functions.{name}:{number}"


class Kimi(CallFormat):
    """Kimi K2's section of calls, in which a call's id names its tool."""

    openers = (SECTION,)
    tags = (SECTION_END, CALL, ARGUMENTS, CALL_END)
    signature = SECTION + CALL

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        def read_call() -> Parse[bool]:
            name = re.sub(r"^functions\.|:\d+$", "", (yield from calls.read_name()))
            if not (yield from calls.reader.accept_after_space(ARGUMENTS)):
                return False
            return (yield from calls.read_arguments(name)) and (
                yield from calls.skip_closers(CALL_END)
            )

        return (yield from calls.read_section(CALL, read_call, SECTION_END))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        options = []
        for name, schema in allowed.tools.items():
            head = lark.terminal(f"{literal(f'functions.{name}:')} /[0-9]{{1,4}}/")
            options.append(f"{head} {lark.tag(ARGUMENTS)} {lark.json(schema)}")
        call = lark.rule(f"{lark.tag(CALL)} {either(options)} {lark.tag(CALL_END)}")
        return f"{repeated(call, '', allowed.several)} {lark.tag(SECTION_END)}"
