"""A cursor over text that is still arriving, for parsers written as generators.

A method yields when it needs more text, and answers only once no later text could change the
answer. So a parser gives the same result however its input is cut. The cursor never moves back,
so the time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]

SPACE = re.compile(r"\s*")

# Tags that are special tokens in some vocabularies. Such a token has no text, so it reaches the
# parsers as a lone surrogate, which decoded text never holds.
_TAGS = """
    <think> </think> [THINK] [/THINK] <tool_call> </tool_call> <|python_tag|> <|assistant|>
    [TOOL_CALLS] [CALL_ID] [ARGS] <arg_key> </arg_key> <arg_value> </arg_value>
"""
MARKS = {tag: chr(0xD800 + place) for place, tag in enumerate(_TAGS.split())}
SURROGATE = re.compile("[\ud800-\udfff]")


def without_marks(text: str) -> str:
    return SURROGATE.sub("", text)


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self.closed = False

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def release(self) -> str:
        """All that was taken since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return without_marks(text)

    def holds_only_space(self) -> bool:
        return not "".join(self._taken).strip()

    def take(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def take_ready(self, chars: re.Pattern[str]) -> str:
        """Takes a run of `chars`, as far as it has arrived."""
        match = chars.match(self._text, self._at)
        return self.take(len(match[0]) if match else 0)

    def peek(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.closed:
            yield
        return self._text[self._at : self._at + 1]

    def take_all(self, chars: re.Pattern[str]) -> Parse[str]:
        """Takes a whole run of `chars`."""
        parts = []
        while (yield from self.peek()) and (part := self.take_ready(chars)):
            parts.append(part)
        return "".join(parts)

    def sees(self, *words: str) -> Parse[str]:
        """The first of `words` that comes next, spelled or as its mark; else nothing."""
        for word in words:
            if (yield from self.peek()) == MARKS.get(word):
                return word
            while word.startswith(ahead := self._text[self._at : self._at + len(word)]):
                if ahead == word:
                    return word
                if self.closed:
                    break
                yield
        return ""

    def accept(self, *words: str) -> Parse[str]:
        """As `sees`, and takes the word."""
        word = yield from self.sees(*words)
        self.take(len(word) if self._text.startswith(word, self._at) else 1)
        return word

    def take_until(self, *words: str, passing: Callable[[], None] | None = None) -> Parse[str]:
        """Takes the text before the first of `words`, calling `passing` as it goes."""
        starts = "".join(word[0] + MARKS.get(word, "") for word in words)
        others = re.compile(f"[^{re.escape(starts)}]*" if starts else "(?s).*")
        parts = []
        while (yield from self.peek()) and not (yield from self.sees(*words)):
            parts.append(self.take() + self.take_ready(others))
            if passing:
                passing()
        return without_marks("".join(parts))
