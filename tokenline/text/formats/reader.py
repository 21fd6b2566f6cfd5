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
Parse = Generator[None, None, T]  # yields to wait for more text, and returns a T

SPACE = re.compile(r"\s*")

# A tag may be a special token, which a parser must see but which adds no text. It is spelled in
# lone surrogates, which decoded text never holds.
_TO_SURROGATES = {ord(char): 0xD800 + index for index, char in enumerate(string.printable + "｜▁")}
_FROM_SURROGATES = {surrogate: char for char, surrogate in _TO_SURROGATES.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode_special(spelling: str) -> str:
    """Spell a special token so that a reader matches it as a tag, and never releases it as text."""
    return spelling.translate(_TO_SURROGATES)


def strip_special(text: str) -> str:
    """Remove whatever `encode_special` spelled."""
    return _SURROGATE.sub("", text)


def parse_whole(parsing: Parse[T]) -> T:
    """Run a parser whose reader was given the whole text, and return its result."""
    try:
        next(parsing)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a closed reader never waits")


class Reader:
    """A cursor that takes text, and keeps it until the parser knows where it belongs.

    `feed` adds text, and setting `closed` marks its end. A reader made with `whole_text` is closed
    from the start.
    """

    def __init__(self, whole_text: str | None = None) -> None:
        self._text = whole_text or ""
        self._position = 0
        self._taken: list[str] = []
        self.closed = whole_text is not None

    @property
    def has_unread(self) -> bool:
        return self._position < len(self._text)

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def release(self) -> str:
        """Return all the text that was taken since the last release, and forget it."""
        text = "".join(self._taken)
        self._taken.clear()
        return strip_special(text)

    def put_back(self) -> None:
        """Make what was taken since the last release unread again."""
        self._text, self._position = "".join(self._taken) + self._text[self._position :], 0
        self._taken.clear()

    def holds_only_space(self) -> bool:
        return not "".join(self._taken).strip()

    def take(self, count: int = 1) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def take_available(self, chars: re.Pattern[str]) -> str:
        """Take a run of `chars`, as far as it has arrived."""
        match = chars.match(self._text, self._position)
        return self.take(len(match[0]) if match else 0)

    def peek(self) -> Parse[str]:
        """Return the next character, or "" at the end."""
        while self._position == len(self._text) and not self.closed:
            yield
        return self._text[self._position : self._position + 1]

    def take_while(self, chars: re.Pattern[str]) -> Parse[str]:
        """Take a whole run of `chars`, and wait for its end."""
        parts = []
        while (yield from self.peek()) and (part := self.take_available(chars)):
            parts.append(part)
        return "".join(parts)

    def looking_at(self, *words: str) -> Parse[str]:
        """Return the first of `words` that comes next, as text or as special tokens, or else ""."""
        for word in words:
            while word.startswith(ahead := self._ahead(len(word))):
                if ahead == word:
                    return word
                if self.closed:
                    break
                yield
        return ""

    def accept(self, *words: str) -> Parse[str]:
        """Take and return the first of `words` that comes next, or else return ""."""
        word = yield from self.looking_at(*words)
        self.take(len(word))
        return word

    def accept_after_space(self, *words: str) -> Parse[str]:
        yield from self.take_while(SPACE)
        return (yield from self.accept(*words))

    def take_until(self, *words: str, on_part: Callable[[str], object] | None = None) -> Parse[str]:
        """Take the text before the first of `words`, and give each part to `on_part`."""
        starts = "".join(word[0] + encode_special(word[0]) for word in words)
        others = re.compile(f"[^{re.escape(starts)}]*" if starts else "(?s).*")
        parts = []
        while (yield from self.peek()) and not (yield from self.looking_at(*words)):
            parts.append(strip_special(self.take() + self.take_available(others)))
            if on_part:
                on_part(parts[-1])
        return "".join(parts)

    def take_through(self, word: str) -> Parse[str | None]:
        """Take text through `word`, and return what was before it, or None if it never comes."""
        text = yield from self.take_until(word)
        return text if (yield from self.accept(word)) else None

    def _ahead(self, count: int) -> str:
        return self._text[self._position : self._position + count].translate(_FROM_SURROGATES)
