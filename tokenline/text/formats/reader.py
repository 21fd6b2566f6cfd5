"""A cursor over text that is still arriving, for parsers written as generators.

A method yields when it needs more text, and answers only once no later text could change the
answer. So a parser gives the same result however its input is cut. Parsers look ahead rather than
go back, so the time is linear.
"""

import re
import string
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]

SPACE = re.compile(r"\s*")

# A tag may be a special token, which must be seen but has no text. Its characters are swapped for
# lone surrogates, which decoded text never holds.
_TO_MARKS = {ord(char): 0xD800 + place for place, char in enumerate(string.printable + "｜▁")}
_FROM_MARKS = {mark: char for char, mark in _TO_MARKS.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_marks(spelling: str) -> str:
    """What to feed a reader for a special token."""
    return spelling.translate(_TO_MARKS)


def without_marks(text: str) -> str:
    return _SURROGATE.sub("", text)


def parse_whole(parsing: Parse[T]) -> T:
    """The result of a parser whose reader was given the whole text."""
    try:
        next(parsing)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a closed reader never waits")


class Reader:
    """Text is first taken, and then released once the parser knows where it belongs."""

    def __init__(self, whole_text: str | None = None) -> None:
        self._text = whole_text or ""
        self._at = 0
        self._taken: list[str] = []
        self.closed = whole_text is not None

    @property
    def has_unread(self) -> bool:
        return self._at < len(self._text)

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def release(self) -> str:
        """All that was taken since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return without_marks(text)

    def put_back(self) -> None:
        """Makes what was taken since the last release unread again."""
        self._text, self._at = "".join(self._taken) + self._text[self._at :], 0
        self._taken.clear()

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
        """The first of `words` that comes next, as text or as special tokens; else nothing."""
        for word in words:
            while word.startswith(ahead := self._ahead(len(word))):
                if ahead == word:
                    return word
                if self.closed:
                    break
                yield
        return ""

    def accept(self, *words: str) -> Parse[str]:
        """As `sees`, and takes the word."""
        word = yield from self.sees(*words)
        self.take(len(word))
        return word

    def accept_after_space(self, *words: str) -> Parse[str]:
        yield from self.take_all(SPACE)
        return (yield from self.accept(*words))

    def take_until(self, *words: str, passing: Callable[[str], object] | None = None) -> Parse[str]:
        """Takes the text before the first of `words`, and gives each part to `passing`."""
        starts = "".join(word[0] + as_marks(word[0]) for word in words)
        others = re.compile(f"[^{re.escape(starts)}]*" if starts else "(?s).*")
        parts = []
        while (yield from self.peek()) and not (yield from self.sees(*words)):
            parts.append(without_marks(self.take() + self.take_ready(others)))
            if passing:
                passing(parts[-1])
        return "".join(parts)

    def take_through(self, word: str) -> Parse[str | None]:
        """Takes `word` too, and returns the text before it; None if the word never comes."""
        text = yield from self.take_until(word)
        return text if (yield from self.accept(word)) else None

    def _ahead(self, count: int) -> str:
        return self._text[self._at : self._at + count].translate(_FROM_MARKS)
