"""Splits a chat reply into reasoning, text and tool calls.

Every character lands in one of the three, but for the tags, the markup around a call's arguments,
and the white space beside them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenline.events import ToolCallDelta
from tokenline.text.constraint import Schema
from tokenline.text.formats import FORMATS, THINK_TAGS, fenced, is_markup
from tokenline.text.formats.base import CallFormat
from tokenline.text.formats.calls import CallReader
from tokenline.text.formats.harmony import Harmony
from tokenline.text.formats.reader import SPACE, Parse, Reader, as_marks


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a reply may hold besides text."""

    think_tag: str | None = None  # opens reasoning
    is_thinking: bool = False  # the prompt has opened it
    is_continued: bool = False  # the prompt ends inside the assistant's message
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each name's parameters
    only_one_call: bool = False
    call_format: CallFormat | None = None  # the model's own
    is_enforced: bool = False  # a grammar allows only valid calls, and only in that format
    is_verbatim: bool = False  # a grammar holds the answer, so any tag in it is text
    response_template: Mapping[str, Any] | None = None  # the model's own format, if not one of ours
    prompt_text: str = ""  # tells that format where the reply starts


class ReplyParser:
    """Is fed one choice's text as it arrives, and drained after each step."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._reader = Reader()
        self._calls = CallReader(
            self._reader,
            expected.tools,
            is_enforced=expected.is_enforced,
            only_one=expected.only_one_call,
        )
        own = expected.call_format
        formats = [own] if own and expected.is_enforced else FORMATS
        self._formats = formats if expected.tools else ()
        self._openers = tuple(dict.fromkeys(tag for f in self._formats for tag in f.openers if tag))
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._is_cut = False
        self.is_reasoning = expected.is_thinking  # the text so far ends inside reasoning
        self._parsing = self._reply()
        self.is_over = False  # nothing that the model goes on to write would count

    @property
    def num_calls(self) -> int:
        """Those that are whole."""
        return self._calls.num_whole

    @property
    def is_undecided(self) -> bool:
        """The text so far ends with what may be the start of a tag."""
        return self._reader.has_unread

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._parsing, None)

    def feed_special(self, spelling: str) -> None:
        if is_markup(spelling):
            self.feed(as_marks(spelling))

    def finish(self, *, is_cut: bool = False) -> None:
        self._reader.closed, self._is_cut = True, is_cut
        self.feed("")

    def drain(self) -> tuple[str, str, list[ToolCallDelta]]:
        """The text, reasoning and calls that are new since the last time."""
        drained = "".join(self._text), "".join(self._reasoning), self._calls.drain()
        self._text.clear()
        self._reasoning.clear()
        return drained

    def _pass_text(self, _: str = "") -> None:
        self._text.append(self._reader.release())

    def _pass_reasoning(self, _: str = "") -> None:
        self._reasoning.append(self._reader.release())

    def _set_reasoning(self, is_reasoning: bool) -> None:
        self.is_reasoning = is_reasoning

    def _reply(self) -> Parse[None]:
        expected = self._expected
        if isinstance(expected.call_format, Harmony):
            yield from expected.call_format.read_reply(
                self._calls,
                self._pass_text,
                self._pass_reasoning,
                self._set_reasoning,
                is_verbatim=expected.is_verbatim,
            )
        else:
            if expected.think_tag:
                yield from self._thinking(expected.think_tag)
            yield from self._answer()
        self.is_over = not self._reader.closed

    def _thinking(self, tag: str) -> Parse[None]:
        reader, expected, closer = self._reader, self._expected, THINK_TAGS[tag]
        if not (expected.is_thinking and expected.is_continued):
            if not (yield from reader.accept_after_space(tag)) and not expected.is_thinking:
                return
            self.is_reasoning = True
            yield from reader.take_all(SPACE)
            reader.release()
        # A call in the reasoning is a draft, unless the reply ends with the block still open.
        openers = () if expected.is_enforced else self._openers
        yield from reader.take_until(closer, *openers, passing=self._pass_reasoning)
        yield from reader.take_until(closer)
        if not (yield from reader.sees(closer)) and not self._is_cut:
            reader.put_back()
            yield from self._text_and_calls(self._pass_reasoning, found=False)
        self._pass_reasoning()
        self.is_reasoning = False
        yield from reader.accept(closer)
        yield from reader.take_all(SPACE)
        reader.release()

    def _answer(self) -> Parse[None]:
        reader, found = self._reader, False
        if self._formats:
            yield from reader.take_all(SPACE)
            if opener := (yield from reader.accept(*self._openers)):
                found = yield from self._read_calls(opener)
            elif not self._expected.is_enforced and (yield from reader.sees(fenced.FENCE)):
                found = yield from fenced.read(self._calls)
            else:
                found = yield from self._read_calls("")
        if self._expected.is_verbatim and not found:
            self._pass_text()
            yield from reader.take_until(passing=self._pass_text)
        yield from self._text_and_calls(self._pass_text, found=found)

    def _text_and_calls(self, pass_text: Callable[..., None], *, found: bool) -> Parse[None]:
        reader = self._reader
        while not self._calls.is_full:
            if found:
                yield from reader.take_all(SPACE)
                reader.release()
            if not (yield from reader.sees(*self._openers)):
                if found and self._expected.is_enforced:
                    return
                pass_text()
                yield from reader.take_until(*self._openers, passing=pass_text)
            if not (yield from reader.peek()):
                return
            # White space alone waits: it goes with the call, or with the text if there is none.
            if not reader.holds_only_space():
                pass_text()
            found = yield from self._read_calls((yield from reader.accept(*self._openers)))

    def _read_calls(self, opener: str) -> Parse[bool]:
        """Reads on in whichever of the opener's formats fits the text that follows it."""
        formats = [f for f in self._formats if opener in f.openers]
        yield from self._reader.take_all(SPACE)
        if (yield from self._reader.sees(*(tag for tag in self._openers if tag[0] == "["))):
            return False  # another opener, and not a list
        for call_format in formats:
            if call_format is formats[-1] or (yield from self._reader.sees(*call_format.follows)):
                return (yield from call_format.read(self._calls, opener))
        return False
