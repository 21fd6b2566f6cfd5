"""Prompt lookup: propose that the text goes on as it did when its last tokens were seen before.

A draft only adds rows to a step. Each token is still picked from its own logits, in order, and
rows after a wrong draft are dropped, so the output cannot change. Work per token is constant.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

MATCH_LENGTHS = (4, 2)  # tokens that must match, best first
FIRST_DRAFT_TOKENS = 2
LONGEST_PAUSE_STEPS = 16


class Draft(NamedTuple):
    """Tokens that may come next. `report` is called with the counts drafted and accepted."""

    token_ids: Sequence[int]
    report: Callable[[int, int], None]


class PromptLookup:
    """Proposes drafts for one sequence. After several are rejected, it pauses."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # grows as the task goes on
        self._follower: dict[tuple[int, ...], int] = {}  # tokens -> position of the next one
        self._num_indexed = 0
        self._source = 0  # where the last draft was copied from
        self._on_track = False  # all of that draft was accepted
        self._length = FIRST_DRAFT_TOKENS
        self._pause_steps = 0
        self._next_pause_steps = 0

    def propose(self, limit: int, *, long_match_only: bool = False) -> list[int]:
        """Up to `limit` tokens. If there are any, `report` must be told how they fared."""
        if self._pause_steps:
            self._pause_steps -= 1
            return []
        tokens = self._token_ids
        if not (self._on_track and tokens[self._source - 1] == tokens[-1]):
            self._on_track = False
            self._source = self._search(MATCH_LENGTHS[:1] if long_match_only else MATCH_LENGTHS)
        self._length = min(self._length, limit)
        return tokens[self._source : self._source + self._length]

    def report(self, num_drafted: int, num_accepted: int) -> None:
        """Draft further after a success, and pause for longer after each wholly rejected draft."""
        self._on_track = num_accepted == num_drafted
        self._source += num_accepted + 1
        self._length = 2 * self._length if self._on_track else max(FIRST_DRAFT_TOKENS, num_accepted)
        if num_accepted:
            self._next_pause_steps = 0
        else:
            self._pause_steps = self._next_pause_steps
            self._next_pause_steps = min(2 * self._next_pause_steps + 1, LONGEST_PAUSE_STEPS)

    def _search(self, lengths: Sequence[int]) -> int:
        """The position after the latest earlier match, or the end if there is none."""
        tokens = self._token_ids
        for length in lengths:
            first = max(self._num_indexed, length)
            columns = [tokens[first - length + offset : -1] for offset in range(length)]
            self._follower.update(zip(zip(*columns, strict=False), itertools.count(first)))
        self._num_indexed = len(tokens)
        matches = (self._follower.get(tuple(tokens[-length:])) for length in lengths)
        return next(filter(None, matches), len(tokens))
