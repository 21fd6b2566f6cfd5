"""Hermes, Qwen 2.5 and 3, SmolLM: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

import json

from tokenline.request import Message
from tokenline.text.formats import json_calls
from tokenline.text.formats.base import AllowedCalls, PromptedFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.lark import GAP, Lark, repeated
from tokenline.text.formats.reader import Parse

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(PromptedFormat):
    """Calls that are JSON objects, each between `<tool_call>` tags."""

    openers = (OPENER,)
    follows = ("{", "[")
    tags = (CLOSER,)
    signature = '<tool_call>{"name": "sample_tool"'
    pattern = f'{OPENER}\n{{"name": <function name>, "arguments": <JSON object>}}\n{CLOSER}'

    def read(self, calls: CallReader, opener: str) -> Parse[bool]:
        found = yield from json_calls.read_calls(calls, is_tagged=True)
        return found and (yield from calls.skip_closers(CLOSER))

    def grammar(self, lark: Lark, allowed: AllowedCalls, opener: str) -> str:
        call = f"{GAP} {json_calls.call_grammar(lark, allowed.tools)} {GAP}"
        between = f"{lark.tag(CLOSER)} {GAP} {lark.tag(OPENER)}"
        # A small model that is made to write the last tag tends to go on with another call.
        return f"{repeated(call, between, allowed.several)} ({lark.tag(CLOSER)})?"

    def write(self, functions: list[Message]) -> str:
        objects = (json.dumps(function, ensure_ascii=False) for function in functions)
        return "\n".join(f"{OPENER}\n{text}\n{CLOSER}" for text in objects)
