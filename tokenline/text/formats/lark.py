"""Writes a grammar in llguidance's Lark, one named rule at a time.

llguidance's lexer takes the longest match and never goes back. So free text and the tag that ends
it are one terminal, and a tag that is a token of its own is named by its id.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from tokenline.text.constraint import LARK_OPTIONS, Schema, styled_schema

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"  # given more white space than this, small models pad without end
COMMA = "/, ?/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return "/" + re.sub(r"(?s)\\.|/|\n", _escape_delimiter, pattern) + "/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def repeated(item: str, separator: str, several: bool) -> str:
    """Allow `item` once, or any number of times from one if `several` is set."""
    return f"{item} ({separator} {item})*" if several else item


def without(text: str, *parts: str) -> str:
    """Restrict the terminal `text` to the strings that hold none of `parts`."""
    return f"({text} & ~({ANY_TEXT} {either(map(literal, parts))} {ANY_TEXT}))" if parts else text


class Lark:
    """Builds one grammar. Each method returns a piece of Lark for use in other rules.

    `tag_ids` maps each tag that is a token of its own to that token's id.
    """

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self._tag_ids = tag_ids
        longest_first = sorted(tag_ids, key=len, reverse=True)
        self._tags = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._bodies: dict[str, str] = {}  # by name
        self._names: dict[str, str] = {}  # by body

    def text(self, start: str) -> str:
        """Return the whole grammar, with `start` as the body of its start rule."""
        rules = (f"{name}: {body}" for name, body in self._bodies.items())
        return "\n".join([LARK_OPTIONS, f"start: {start}", *rules])

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {styled_schema(schema)}")

    def declare(self) -> str:
        """Reserve a name for a recursive rule, which `define` gives its body later."""
        name = f"rule_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def tag(self, text: str) -> str:
        """Match exactly `text`, with the model's own tokens for any tags in it."""
        parts = filter(None, self._tags.split(text))
        return " ".join(
            f"<[{self._tag_ids[part]}]>" if part in self._tag_ids else literal(part)
            for part in parts
        )

    def until(self, text: str, tag: str) -> str:
        """Match the terminal `text`, and then `tag`."""
        spelled = self._tags.split(tag)[0]  # the plain text before the tag's first special token
        both = f"{text} {literal(spelled)}" if spelled else text
        return f"{self.terminal(both)} {self.tag(tag[len(spelled) :])}"

    def in_order(self, members: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """Match each (piece, is_required) in turn, with `separator` between those present."""
        # Built from the last member back. Both rules match the members from this one on:
        # `from_start` when none has been written yet, and `after_one` when a separator is due.
        from_start = after_one = ""
        may_be_empty = True
        for piece, is_required in reversed(members):
            piece = self.rule(piece)
            first = f"{piece} {after_one}"
            from_start = self.rule(
                first if is_required or not from_start else f"{first} | {from_start}"
            )
            after_one = self.rule(f"({separator} {piece}){'' if is_required else '?'} {after_one}")
            may_be_empty &= not is_required
        return f"{from_start}?" if from_start and may_be_empty else from_start

    def _named(self, prefix: str, body: str) -> str:
        key = prefix + body
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._bodies)}"
            self._bodies[self._names[key]] = body
        return self._names[key]


def _escape_delimiter(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])
