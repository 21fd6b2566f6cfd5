"""Tries grammars with the model's vocabulary. It runs only in the sandbox.

llguidance builds most of its state as tokens arrive, so a grammar that compiles may still fail or
be slow further in. A short random walk finds most of those.
"""

import random
import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from llguidance import LLMatcher

from tokenline.grammars.guidance import make_matcher, make_tokenizer

WALK_TOKENS = 32
WALKING_SECONDS = 0.6  # for each kind of walk, so that walks alone use up no time limit
_PUNCTUATION = (b"{", b"[", b",", b":", b'"')


class Trial:
    """Compiles and walks grammars, and notes how slow their masks were."""

    def __init__(self, pieces: Sequence[bytes], special_ids: Collection[int]) -> None:
        self._tokenizer = make_tokenizer(pieces, special_ids)
        self._every_id = (1 << len(pieces)) - 1
        self._punctuation = [id_ for id_, piece in enumerate(pieces) if piece in _PUNCTUATION]
        self._seconds_walked: defaultdict[str, float] = defaultdict(float)  # by kind
        self.mask_seconds = 0.0  # the mean of the slowest walk

    def compile(self, lark: str) -> str:
        """llguidance's error, or an empty string."""
        return make_matcher(self._tokenizer, lark).get_error()

    def walk_text(self, lark: str) -> str:
        """The same, after a walk that takes any tokens, and so stays inside a string."""
        return self._walk("text", lark, preferred=[])

    def walk_structure(self, lark: str) -> str:
        """The same, after a walk that leaves strings soon, and goes on to more values."""
        preferred = [*map(int, re.findall(r"<\[(\d{1,9})\]>", lark)), *self._punctuation]
        return self._walk("structure", lark, preferred)

    def _walk(self, kind: str, lark: str, preferred: list[int]) -> str:
        if self._seconds_walked[kind] > WALKING_SECONDS:
            return ""
        began = time.process_time()
        matcher = make_matcher(self._tokenizer, lark)
        chance = random.Random(0)  # the same verdict each time
        compiled = time.process_time()
        for _ in range(WALK_TOKENS):
            if not (allowed := self._allowed(matcher)):
                break
            if choices := [id_ for id_ in preferred if allowed >> id_ & 1]:
                matcher.consume_token(chance.choice(choices))
            else:
                matcher.consume_token(_some_set_bit(allowed, chance))
        ended = time.process_time()
        self._seconds_walked[kind] += ended - began
        self.mask_seconds = max(self.mask_seconds, (ended - compiled) / WALK_TOKENS)
        return matcher.get_error()

    def _allowed(self, matcher: LLMatcher) -> int:
        """A bit for each id that may come next, less llguidance's own end token."""
        return int.from_bytes(matcher.compute_bitmask(), "little") & self._every_id


def _some_set_bit(bits: int, chance: random.Random) -> int:
    start = chance.randrange(bits.bit_length())
    rest = bits >> start
    return start + (rest & -rest).bit_length() - 1
