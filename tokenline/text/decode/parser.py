"""Splits a chat reply into reasoning, text and tool calls.

Every character lands in one of the three, except the tags, the markup around a call's arguments,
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
from tokenline.text.formats.reader import SPACE, Parse, Reader, encode_special


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """Tells a parser what a reply may hold besides text, and where the prompt leaves off."""

    think_tag: str | None = None  # opens reasoning
    is_thinking: bool = False  # the prompt has opened it
    is_continued: bool = False  # the prompt ends inside the assistant's message
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameters by tool name
    only_one_call: bool = False
    call_format: CallFormat | None = None  # the model's own
    is_enforced: bool = False  # a grammar allows only valid calls, and only in that format
    is_verbatim: bool = False  # a grammar constrains the answer, so any tag in it is text
    response_template: Mapping[str, Any] | None = None  # the model's own format, if not one of ours
    prompt_text: str = ""  # tells that format where the reply starts


class ReplyParser:
    """Splits one choice's text: `feed` it as it arrives, `drain` after each step, and `finish`."""

    def __init__(self, spec: ReplySpec) -> None:
        self._spec = spec
        self._reader = Reader()
        self._calls = CallReader(
            self._reader,
            spec.tools,
            is_enforced=spec.is_enforced,
            only_one=spec.only_one_call,
        )
        own_format = spec.call_format
        formats = [own_format] if own_format and spec.is_enforced else FORMATS
        self._formats = formats if spec.tools else ()
        openers = (tag for call_format in self._formats for tag in call_format.openers if tag)
        self._openers = tuple(dict.fromkeys(openers))
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._is_cut = False
        self.is_reasoning = spec.is_thinking  # the text so far ends inside reasoning
        self._parsing = self._read_reply()
        self.is_over = False  # nothing that the model goes on to write would count

    @property
    def num_calls(self) -> int:
        """The number of complete calls so far."""
        return self._calls.num_complete

    @property
    def is_undecided(self) -> bool:
        """Whether the text so far ends with what may be the start of a tag."""
        return self._reader.has_unread

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._parsing, None)

    def feed_special(self, spelling: str) -> None:
        if is_markup(spelling):
            self.feed(encode_special(spelling))

    def finish(self, *, is_cut: bool = False) -> None:
        """End the reply. `is_cut` says that a limit or a cancellation ended it, not the model."""
        self._reader.closed, self._is_cut = True, is_cut
        self.feed("")

    def drain(self) -> tuple[str, str, list[ToolCallDelta]]:
        """Return the text, reasoning and calls that are new since the last drain."""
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

    def _read_reply(self) -> Parse[None]:
        spec = self._spec
        if isinstance(spec.call_format, Harmony):
            yield from spec.call_format.read_reply(
                self._calls,
                self._pass_text,
                self._pass_reasoning,
                self._set_reasoning,
                is_verbatim=spec.is_verbatim,
            )
        else:
            if spec.think_tag:
                yield from self._read_reasoning(spec.think_tag)
            yield from self._read_answer()
        self.is_over = not self._reader.closed

    def _read_reasoning(self, tag: str) -> Parse[None]:
        reader, spec, closer = self._reader, self._spec, THINK_TAGS[tag]
        if not (spec.is_thinking and spec.is_continued):
            if not (yield from reader.accept_after_space(tag)) and not spec.is_thinking:
                return
            self.is_reasoning = True
            yield from reader.take_while(SPACE)
            reader.release()
        # A call in the reasoning is only a thought, unless the reply ends inside the block.
        openers = () if spec.is_enforced else self._openers
        yield from reader.take_until(closer, *openers, on_part=self._pass_reasoning)
        yield from reader.take_until(closer)
        if not (yield from reader.looking_at(closer)) and not self._is_cut:
            reader.put_back()
            yield from self._read_text_and_calls(self._pass_reasoning, found=False)
        self._pass_reasoning()
        self.is_reasoning = False
        yield from reader.accept(closer)
        yield from reader.take_while(SPACE)
        reader.release()

    def _read_answer(self) -> Parse[None]:
        reader, found = self._reader, False
        if self._formats:
            yield from reader.take_while(SPACE)
            if opener := (yield from reader.accept(*self._openers)):
                found = yield from self._read_calls(opener)
            elif not self._spec.is_enforced and (yield from reader.looking_at(fenced.FENCE)):
                found = yield from fenced.read(self._calls)
            else:
                found = yield from self._read_calls("")
        if self._spec.is_verbatim and not found:
            self._pass_text()
            yield from reader.take_until(on_part=self._pass_text)
        yield from self._read_text_and_calls(self._pass_text, found=found)

    def _read_text_and_calls(self, pass_text: Callable[..., None], *, found: bool) -> Parse[None]:
        """Read text and calls by turns to the end. `found` says that calls have just been read."""
        reader = self._reader
        while not self._calls.is_full:
            if found:
                yield from reader.take_while(SPACE)
                reader.release()
            if not (yield from reader.looking_at(*self._openers)):
                if found and self._spec.is_enforced:
                    return
                pass_text()
                yield from reader.take_until(*self._openers, on_part=pass_text)
            if not (yield from reader.peek()):
                return
            # White space alone waits: it goes with the call, or with the text if there is none.
            if not reader.holds_only_space():
                pass_text()
            found = yield from self._read_calls((yield from reader.accept(*self._openers)))

    def _read_calls(self, opener: str) -> Parse[bool]:
        """Read calls in whichever of the opener's formats fits the text that follows it."""
        formats = [call_format for call_format in self._formats if opener in call_format.openers]
        yield from self._reader.take_while(SPACE)
        if (yield from self._reader.looking_at(*(tag for tag in self._openers if tag[0] == "["))):
            return False  # another opener, such as [TOOL_CALLS], and not a list
        for call_format in formats:
            if call_format is formats[-1] or (
                yield from self._reader.looking_at(*call_format.follows)
            ):
                return (yield from call_format.read(self._calls, opener))
        return False
