"""The grammar of a whole reply: reasoning, and then calls, a constrained answer or free text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenline.text.constraint import Schema, nested_lark
from tokenline.text.formats import THINK_TAGS
from tokenline.text.formats.base import AllowedCalls, CallFormat, UntaggedFormat
from tokenline.text.formats.harmony import Harmony
from tokenline.text.formats.lark import ANY_TEXT, GAP, Lark, either, literal, without

_ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # all that the parser takes for white space
# A model that wants to go on in words after its calls, and may not, writes call after call instead.
# So the grammar allows text there, and the parser ends the reply at its first character.
_AFTER_CALLS = rf"{GAP} /[^\s<\[{{,;](?s:.*)/?"


@dataclass(frozen=True, kw_only=True)
class ReplyGrammar:
    """Writes the grammar of a reply. Its fields are all that this needs, besides the schemas."""

    call_format: CallFormat
    tool_names: Sequence[str]
    several_calls: bool
    must_call: bool
    has_answer_schema: bool
    think_tag: str | None  # None if the model is not to reason
    is_thinking: bool  # the prompt has opened the reasoning
    tag_ids: Mapping[str, int]
    has_reasoned: bool = False  # the grammar starts where the reasoning was closed

    def write_lark(self, schemas: Sequence[Schema], pattern: str | None = None) -> str:
        """Write the grammar. `schemas` are those of the tools, and then that of the answer."""
        lark = Lark(self.tag_ids)
        answer = lark.json(schemas[-1]) if self.has_answer_schema else None
        if pattern is not None:
            answer = lark.rule(nested_lark(pattern))
        allowed = AllowedCalls(
            dict(zip(self.tool_names, schemas, strict=False)),
            self.several_calls,
            beside_text=not (self.must_call or answer),
        )
        if isinstance(self.call_format, Harmony):
            start = self.call_format.reply_grammar(lark, allowed, answer, self.has_reasoned)
        elif allowed.beside_text:
            start = self._with_text(lark, allowed)
        else:
            start = self._without_text(lark, allowed, answer)
        return lark.text(start)

    def _without_text(self, lark: Lark, allowed: AllowedCalls, answer: str | None) -> str:
        """Allow calls or a constrained answer, after any reasoning."""
        options = [answer] if answer else []
        if allowed.tools:
            opener = self.call_format.openers[0]
            calls = self.call_format.grammar(lark, allowed, opener)
            options.append(f"{lark.tag(opener)} {calls} {_AFTER_CALLS}")
        body = lark.rule(either(options))
        if self.has_reasoned or not self.think_tag:
            return body
        if self.is_thinking:
            return f"{self._reasoning(lark)} {GAP} {body}"
        return f"({GAP} {lark.tag(self.think_tag)} {self._reasoning(lark)} {GAP})? {body}"

    def _with_text(self, lark: Lark, allowed: AllowedCalls) -> str:
        """Allow calls, and any text that the parser would not take for the start of one."""
        call_format = self.call_format
        tags = list(filter(None, call_format.openers))
        starts = [literal(self.think_tag)] if self.think_tag else []
        options = []
        if isinstance(call_format, UntaggedFormat):
            starts += map(call_format.head, allowed.tools)
            options.append(f"{call_format.grammar(lark, allowed, '')} {_AFTER_CALLS}")
        text = without(ANY_TEXT, *tags)
        if starts:
            text = f"({text} & ~({_ANY_SPACE} {either(starts)} {ANY_TEXT}))"
        options.append(lark.terminal(text))
        for tag in tags:
            calls = call_format.grammar(lark, replace(allowed, beside_text=False), tag)
            options.append(f"{lark.until(text, tag)} {calls} {_AFTER_CALLS}")
        body = lark.rule(either(options))
        if self.has_reasoned or not self.think_tag:
            return body
        if self.is_thinking:
            return f"{self._reasoning(lark)} {body}"
        return f"({lark.until(_ANY_SPACE, self.think_tag)} {self._reasoning(lark)})? {body}"

    def _reasoning(self, lark: Lark) -> str:
        closer = THINK_TAGS[self.think_tag or ""]
        return lark.until(without(ANY_TEXT, closer), closer)
