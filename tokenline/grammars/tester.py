"""Tests grammars with the model's vocabulary. It runs only in the sandbox.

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


class GrammarTester:
    """Compiles grammars, takes random walks through them, and times their masks.

    Each method returns llguidance's error, or an empty string if there was none.
    """

    def __init__(self, pieces: Sequence[bytes], special_ids: Collection[int]) -> None:
        self._tokenizer = make_tokenizer(pieces, special_ids)
        self._all_ids_mask = (1 << len(pieces)) - 1
        self._punctuation = [id_ for id_, piece in enumerate(pieces) if piece in _PUNCTUATION]
        self._seconds_walked: defaultdict[str, float] = defaultdict(float)  # by kind
        self.mask_seconds = 0.0  # the mean of the slowest walk

    def compile_error(self, lark: str) -> str:
        return make_matcher(self._tokenizer, lark).get_error()

    def text_walk_error(self, lark: str) -> str:
        """Walk with any tokens, which mostly stays inside one string."""
        return self._walk("text", lark, preferred=[])

    def structure_walk_error(self, lark: str) -> str:
        """Walk with tags and punctuation first, to leave strings soon and reach more values."""
        preferred = [*map(int, re.findall(r"<\[(\d{1,9})\]>", lark)), *self._punctuation]
        return self._walk("structure", lark, preferred)

    def _walk(self, kind: str, lark: str, preferred: list[int]) -> str:
        if self._seconds_walked[kind] > WALKING_SECONDS:
            return ""
        began = time.process_time()
        matcher = make_matcher(self._tokenizer, lark)
        rng = random.Random(0)  # the same verdict each time
        compiled = time.process_time()
        for _ in range(WALK_TOKENS):
            if not (allowed := self._allowed(matcher)):
                break
            if choices := [id_ for id_ in preferred if allowed >> id_ & 1]:
                matcher.consume_token(rng.choice(choices))
            else:
                matcher.consume_token(_random_set_bit(allowed, rng))
        ended = time.process_time()
        self._seconds_walked[kind] += ended - began
        self.mask_seconds = max(self.mask_seconds, (ended - compiled) / WALK_TOKENS)
        return matcher.get_error()

    def _allowed(self, matcher: LLMatcher) -> int:
        """Return a bit for each id that may come next, without llguidance's own end token."""
        return int.from_bytes(matcher.compute_bitmask(), "little") & self._all_ids_mask


def _random_set_bit(bits: int, rng: random.Random) -> int:
    """Return the index of the first set bit from a random position on."""
    start = rng.randrange(bits.bit_length())
    rest = bits >> start
    return start + (rest & -rest).bit_length() - 1  # `x & -x` is the lowest set bit of x
