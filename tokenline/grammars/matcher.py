"""Follows a grammar, token by token, in a runner's process. Grammars have passed the sandbox."""

import asyncio
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from tokenline.contract import Grammar, Vocabulary
from tokenline.grammars.guidance import make_matcher, make_tokenizer, reason_for, refusal

__all__ = ["Matcher", "Matchers", "refusal"]  # all that runners may use of this package

CACHED_VOCABULARIES = 4
CACHED_CHEAP_GRAMMARS = 32
CACHED_COSTLY_GRAMMARS = 4
COSTLY_COMPILE_SECONDS = 0.05
REBUILD_AFTER_MASK_SECONDS = 1.0


@dataclass
class _Compiled:
    """A matcher at the start. Its copies share its lexer, which grows as they compute masks."""

    matcher: LLMatcher
    vocabulary: Vocabulary  # kept, since caches key on its identity
    mask_seconds: float = 0.0
    has_failed: bool = False  # a lexer that has hit a limit fails for every copy

    @property
    def needs_rebuild(self) -> bool:
        return self.has_failed or self.mask_seconds > REBUILD_AFTER_MASK_SECONDS


class Matcher:
    """Tracks one job's position in its grammar, and says which tokens may come next.

    It knows no end ids: the runner allows those when `is_complete`. If the grammar fails, which a
    very ambiguous one can, a method raises `UnsupportedError`.
    """

    def __init__(self, grammar: Grammar, compiled: _Compiled) -> None:
        self.special_ids = grammar.vocabulary.special_ids
        self._param = grammar.param
        self._num_pieces = len(grammar.vocabulary.pieces)
        self._compiled = compiled
        self._matcher = compiled.matcher.deep_copy()
        self._mask: bytes | None = None

    def __copy__(self) -> "Matcher":
        """Return a matcher at the same position, which advances without moving this one."""
        clone = object.__new__(Matcher)
        vars(clone).update(vars(self), _matcher=self._matcher.deep_copy())
        return clone

    def prepare(self) -> float:
        """Compute the next mask now, and return the seconds that it took. It never raises."""
        if self._mask is not None:
            return 0.0
        began = time.perf_counter()
        self._mask = self._matcher.compute_bitmask()
        seconds = time.perf_counter() - began
        self._compiled.mask_seconds += seconds
        return seconds

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        """Return a mask, [vocab_size], of the tokens that may come next."""
        self.prepare()
        self._check()
        bits = np.frombuffer(self._mask or b"", dtype=np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        allowed[self._num_pieces :] = False
        return allowed

    def advance(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)
        self._check()

    def is_complete(self) -> bool:
        """Return whether the reply may end here, though a number or free text could still grow."""
        return self._matcher.is_accepting()

    def is_exhausted(self) -> bool:
        """Return whether the reply must end here."""
        return self.is_complete() and not self.allowed(self._num_pieces).any()

    def _check(self) -> None:
        if self._matcher.is_error():
            self._compiled.has_failed = True
            raise refusal(reason_for(self._matcher.get_error()), self._param)


class _GrammarCache:
    """The latest compiled grammars, and the one thread that may touch them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.compiled: OrderedDict[tuple[int, str], _Compiled] = OrderedDict()
        self.thread = ThreadPoolExecutor(1, "grammar")


class Matchers:
    """Makes matchers, compiling a grammar once for all the jobs that use it.

    It has two threads of its own: one for cheap grammars, and one for costly ones. They end when
    it is collected.
    """

    def __init__(self) -> None:
        self._cheap = _GrammarCache(CACHED_CHEAP_GRAMMARS)
        self._costly = _GrammarCache(CACHED_COSTLY_GRAMMARS)
        self._tokenizers: OrderedDict[int, tuple[Vocabulary, LLTokenizer]] = OrderedDict()
        self._tokenizers_lock = threading.Lock()

    async def make(self, grammar: Grammar) -> Matcher:
        """Make a matcher on a worker thread. Cancelling drops the work, unless it has begun."""
        thread = self._cache_for(grammar).thread
        return await asyncio.get_running_loop().run_in_executor(thread, self.make_now, grammar)

    def make_now(self, grammar: Grammar) -> Matcher:
        """Make a matcher on the caller's thread, which must be the only one to use this object."""
        cache, key = self._cache_for(grammar), (id(grammar.vocabulary), grammar.lark)
        compiled = cache.compiled.pop(key, None)
        if compiled is None or compiled.needs_rebuild:
            matcher = make_matcher(self._tokenizer(grammar.vocabulary), grammar.lark)
            if matcher.is_error():
                raise refusal(reason_for(matcher.get_error()), grammar.param)
            compiled = _Compiled(matcher, grammar.vocabulary)
        cache.compiled[key] = compiled
        if len(cache.compiled) > cache.capacity:
            cache.compiled.popitem(last=False)
        return Matcher(grammar, compiled)

    def _cache_for(self, grammar: Grammar) -> _GrammarCache:
        return self._costly if grammar.compile_seconds > COSTLY_COMPILE_SECONDS else self._cheap

    def _tokenizer(self, vocabulary: Vocabulary) -> LLTokenizer:
        with self._tokenizers_lock:
            entry = self._tokenizers.pop(id(vocabulary), None)
            entry = entry or (vocabulary, make_tokenizer(vocabulary.pieces, vocabulary.special_ids))
            self._tokenizers[id(vocabulary)] = entry
            if len(self._tokenizers) > CACHED_VOCABULARIES:
                self._tokenizers.popitem(last=False)
            return entry[1]
