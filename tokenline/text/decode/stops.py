"""Stop strings, found by an Aho-Corasick automaton.

The work per character does not grow with the number or the length of the strings. Exactly the
text that could still become a stop string is held back.
"""

from collections import deque
from collections.abc import Iterable


class StopStrings:
    """The automaton of a request's stop strings, which its choices share.

    A state stands for a prefix of a stop string, and state 0 for the empty one.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._next: list[dict[str, int]] = [{}]
        self.depth = [0]  # by state: the length of its prefix
        self.matched = [0]  # by state: the length of the longest stop string that ends it
        for string in strings:
            state = 0
            for char in string:
                if char not in self._next[state]:
                    self._next[state][char] = len(self._next)
                    self._next.append({})
                    self.depth.append(self.depth[state] + 1)
                    self.matched.append(0)
                state = self._next[state][char]
            self.matched[state] = len(string)

        self._fallback = [0] * len(self._next)  # by state: its longest suffix that is a state
        queue = deque(self._next[0].values())
        while queue:
            state = queue.popleft()
            for char, child in self._next[state].items():
                self._fallback[child] = suffix = self.advance(self._fallback[state], char)
                self.matched[child] = self.matched[child] or self.matched[suffix]
                queue.append(child)

    def advance(self, state: int, char: str) -> int:
        while state and char not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(char, 0)


class StopFilter:
    """Passes one choice's text on, up to its first stop string."""

    def __init__(self, strings: StopStrings, *, include_stop: bool = False) -> None:
        self._include_stop = include_stop
        self._strings = strings
        self._state = 0
        self._held: deque[str] = deque()  # one item per character
        self.matched: str | None = None  # the stop string that ended the text

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Take one token's text, and return what can be sent now.

        If it completes several stop strings, the one that begins first wins.
        """
        strings, held = self._strings, self._held
        matches = []  # the start and the length of each
        for char in text:
            held.append(char)
            self._state = strings.advance(self._state, char)
            if may_stop and (length := strings.matched[self._state]):
                matches.append((len(held) - length, length))
        # Release the text before the first match, or else all that cannot begin one.
        num_released, length = min(matches, default=(len(held) - strings.depth[self._state], 0))
        released = "".join([held.popleft() for _ in range(num_released)])
        if matches:
            self.matched = self.flush()[:length]
            released += self.matched if self._include_stop else ""
        return released

    def flush(self) -> str:
        """Return the text that was held back. No stop string can begin in it any more."""
        self._state = 0
        text = "".join(self._held)
        self._held.clear()
        return text
