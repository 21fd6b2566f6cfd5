"""DeepSeek V3 and R1: a section of calls, each between `<｜tool▁call▁begin｜>` and its end tag.

V3.1 writes `f<｜tool▁sep｜>{...}` there. V3 and R1 write `function<｜tool▁sep｜>f`, and then the
arguments in a fenced block.
"""

import json

from tokenline.request import Message
from tokenline.text.formats.base import AllowedCalls, PromptedFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import GAP, Lark, either, repeated
from tokenline.text.formats.reader import SPACE, Parse

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeek(PromptedFormat):
    """DeepSeek's section of calls. `is_fenced` picks the form of V3 and R1 over that of V3.1."""

    openers = (SECTION,)
    tags = (SECTION_END, CALL, SEPARATOR, CALL_END)

    def __init__(self, *, is_fenced: bool) -> None:
        self._is_fenced = is_fenced
        self._tail = f"\n```{CALL_END}" if is_fenced else CALL_END
        self.signature = self._head("sample_tool")
        self.pattern = (
            f"{SECTION}{self._head('<function name>')}<JSON object>{self._tail}{SECTION_END}"
        )

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        reader = calls.reader

        def read_call() -> Parse[bool]:
            name = yield from calls.read_name()
            if not (yield from reader.accept(SEPARATOR)):
                return False
            yield from reader.take_while(SPACE)
            if not (yield from reader.looking_at("{")):
                name = yield from calls.read_name()
                yield from reader.accept_after_space("```json", "```")
            return (yield from calls.read_arguments(name)) and (
                yield from calls.skip_closers("```", CALL_END)
            )

        return (yield from calls.read_section(CALL, read_call, SECTION_END))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = either(
            f"{lark.tag(self._head(name))} {lark.json(schema)}"
            for name, schema in allowed.tools.items()
        )
        call = lark.rule(f"{call} {lark.tag(self._tail)}")
        return f"{repeated(call, GAP, allowed.several)} {lark.tag(SECTION_END)}"

    def write(self, functions: list[Message]) -> str:
        calls = (
            self._head(function["name"])
            + json.dumps(function["arguments"], ensure_ascii=False)
            + self._tail
            for function in functions
        )
        separator = "\n" if self._is_fenced else ""
        return SECTION + separator.join(calls) + SECTION_END

    def _head(self, name: str) -> str:
        if self._is_fenced:
            return f"{CALL}function{SEPARATOR}{name}\n```json\n"
        return f"{CALL}{name}{SEPARATOR}"
