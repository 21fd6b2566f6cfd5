"""Parses the reply of a model that declares its own format, in a `response_template`.

transformers does the parsing. It raises on a malformed call, so the text that it has not yet
given back is kept here, and is sent as text if that happens.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenline.events import ToolCallDelta
from tokenline.text.decode.parser import ReplySpec
from tokenline.text.formats.argument_types import ArgumentType
from tokenline.text.formats.calls import NAME, new_call_id
from tokenline.text.formats.reader import strip_special

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def reasoning_closer(template: Mapping[str, Any]) -> str | None:
    """Return the tag that ends reasoning, if the template spells one out."""
    fields = template.get("fields", {})
    closer = next((fields[name].get("close") for name in _REASONING_FIELDS if name in fields), None)
    return closer[0] if isinstance(closer, list) else closer


def _is_in_reasoning(event: Mapping[str, Any]) -> bool:
    return event["field"] in _REASONING_FIELDS and event["type"] != "region_close"


class ResponseTemplateParser:
    """Splits a reply with transformers' `ResponseParser`, behind the methods of `ReplyParser`."""

    def __init__(self, template: Mapping[str, Any], spec: ReplySpec) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._spec = spec
        tools = [{"name": name, "parameters": schema} for name, schema in spec.tools.items()]
        self._parser: Any = ResponseParser(dict(template), spec.prompt_text, tools=[*tools])
        self._special: set[str] = set()
        self._unsent = ""
        self._call_length = 0  # how much of `_unsent` is known to be the open call
        self._is_in_call = False
        self._text = self._reasoning = ""
        self._calls: list[ToolCallDelta] = []
        self.num_calls = 0
        self.is_reasoning = any(map(_is_in_reasoning, self._parser.initial_events[-1:]))

    @property
    def is_over(self) -> bool:
        return self._spec.only_one_call and self.num_calls > 0

    @property
    def is_undecided(self) -> bool:
        return bool(self._unsent)

    def feed_special(self, spelling: str) -> None:
        self._special.add(spelling)
        self.feed(spelling)

    def feed(self, text: str) -> None:
        self._unsent += text
        try:
            if self._parser:
                self._read(self._parser.feed(text))
        except Exception:  # a malformed call: the rest of the reply is text
            self._parser = None
        if not self._parser:
            self._text += self._take(len(self._unsent))

    def finish(self, *, is_cut: bool) -> None:
        try:
            # Half a call may well parse, and must not be taken for a call.
            if self._parser and not (is_cut and self._is_in_call):
                self._read(self._parser.finalize()[1])
                return
        except Exception:  # a malformed call, which is sent as text below
            pass
        self._text += self._take(len(self._unsent))

    def drain(self) -> tuple[str, str, list[ToolCallDelta]]:
        drained = self._text, self._reasoning, self._calls
        self._text, self._reasoning, self._calls = "", "", []
        return drained

    def _read(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, is_call = event["type"], event["field"] == "tool_calls"
            self._is_in_call = is_call and kind != "region_close"
            self.is_reasoning = _is_in_reasoning(event)
            if kind == "region_chunk":
                start = self._unsent.find(event["text"], self._call_length)
                if is_call:
                    self._call_length = start + len(event["text"])
                    continue
                self._take(start)  # delimiters
                if event["field"] in _REASONING_FIELDS:
                    self._reasoning += self._take(len(event["text"]))
                else:
                    self._text += self._take(len(event["text"]))
            elif kind == "region_close" and is_call:
                self._add_calls(event["value"])
                self._take(self._call_length)

    def _add_calls(self, value: Any) -> None:
        for call in value if isinstance(value, list) else [value]:
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            tools = self._spec.tools
            if not (tools and name and NAME.fullmatch(name) and isinstance(arguments, dict)):
                raise ValueError("not a call")
            if not self.is_over:
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                text = strip_special(ArgumentType(tools.get(name, {})).from_json(text))
                self._calls.append(ToolCallDelta(self.num_calls, new_call_id(), name, text))
                self.num_calls += 1

    def _take(self, length: int) -> str:
        """Remove the start of the unsent text, and return it without special tokens."""
        length = max(length, 0)
        text, self._unsent, self._call_length = self._unsent[:length], self._unsent[length:], 0
        for spelling in self._special:
            text = text.replace(spelling, "")
        return text
