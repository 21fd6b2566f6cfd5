"""Splits a chat reply into reasoning, text and tool calls.

Every character lands in one of the three, but for the tags, the JSON around a call's arguments,
and the white space beside them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from tokenline.events import ToolCallDelta
from tokenline.text.formats.calls import HELD_CHARS, OPENERS, CallReader
from tokenline.text.formats.reader import MARKS, SPACE, Parse, Reader

THINK_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a reply may hold besides text."""

    think_tag: str | None = None  # opens reasoning
    is_thinking: bool = False  # the prompt has opened it
    tools: Mapping[str, Any] = field(default_factory=dict)  # each name's parameters
    only_one_call: bool = False
    is_json: bool = False  # a grammar makes the whole reply one JSON value
    must_call: bool = False  # and that value is calls
    response_template: Mapping[str, Any] | None = None  # the model's own format, if not one of ours
    prompt_text: str = ""  # tells that format where the reply starts


class ReplyParser:
    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._reader = Reader()
        self._calls = CallReader(
            self._reader,
            expected.tools,
            held_chars=0 if expected.must_call else HELD_CHARS,
            only_one=expected.only_one_call,
        )
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._parsing = self._reply()

    @property
    def num_calls(self) -> int:
        """Those that are whole."""
        return self._calls.num_whole

    def mark(self, spelling: str) -> str:
        """What to feed for a special token."""
        return MARKS.get(spelling, "")

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._parsing, None)

    def finish(self, *, is_cut: bool = False) -> None:
        """These formats show by themselves whether a call is whole, so `is_cut` adds nothing."""
        self._reader.closed = True
        self.feed("")

    def drain(self) -> tuple[str, str, list[ToolCallDelta]]:
        """The text, reasoning and calls that are new since the last time."""
        calls = []
        for _, group in groupby(self._calls.deltas, key=lambda delta: delta.index):
            parts = list(group)
            if arguments := "".join(part.arguments for part in parts):
                calls.append(replace(parts[0], arguments=arguments))
        drained = "".join(self._text), "".join(self._reasoning), calls
        for sent in (self._text, self._reasoning, self._calls.deltas):
            sent.clear()
        return drained

    def _pass_text(self) -> None:
        self._text.append(self._reader.release())

    def _pass_reasoning(self) -> None:
        self._reasoning.append(self._reader.release())

    def _reply(self) -> Parse[None]:
        reader, expected = self._reader, self._expected
        if expected.think_tag:
            yield from self._thinking(expected.think_tag)
        openers = OPENERS if expected.tools and not expected.is_json else ()
        found = bool(expected.tools) and (yield from self._calls.untagged())
        while not self._calls.is_full:
            if found:
                yield from reader.take_all(SPACE)
                reader.release()
            if not (yield from reader.sees(*openers)):
                self._pass_text()
                yield from reader.take_until(*openers, passing=self._pass_text)
            if not (yield from reader.peek()):
                return
            # White space alone waits: it goes with the call, or with the text if there is none.
            if not reader.holds_only_space():
                self._pass_text()
            found = yield from self._calls.tagged()

    def _thinking(self, tag: str) -> Parse[None]:
        reader = self._reader
        yield from reader.take_all(SPACE)
        if not (yield from reader.accept(tag)) and not self._expected.is_thinking:
            return
        yield from reader.take_all(SPACE)
        reader.release()
        yield from reader.take_until(THINK_TAGS[tag], passing=self._pass_reasoning)
        yield from reader.accept(THINK_TAGS[tag])
        yield from reader.take_all(SPACE)
        reader.release()
