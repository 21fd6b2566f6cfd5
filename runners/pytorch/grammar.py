"""JSON schemas as token masks, by llguidance. A schema is enforced whole, or refused."""

import functools
import re
import threading

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenline.contract import Grammar, Vocabulary
from tokenline.errors import BadRequestError, UnsupportedError

LIMITS = LLParserLimits(verbose_errors=False)
CACHED_VOCABULARIES = 4
CACHED_SCHEMAS = 32


class Matcher:
    """One job's place in its grammar. It knows nothing of end ids."""

    def __init__(self, matcher: LLMatcher, num_pieces: int) -> None:
        self._matcher = matcher
        self._num_pieces = num_pieces

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        """[vocab_size]: the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        allowed[self._num_pieces :] = False
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def is_complete(self) -> bool:
        """The text so far is a whole value, though a number could still grow."""
        return self._matcher.is_accepting()

    def is_exhausted(self) -> bool:
        return self.is_complete() and not self.allowed(self._num_pieces).any()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


class GrammarCompiler:
    """Blocking and thread-safe. It keeps the latest vocabularies and schemas."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokenizer = functools.lru_cache(CACHED_VOCABULARIES)(_tokenizer)
        self._compiled = functools.lru_cache(CACHED_SCHEMAS)(self._compile)

    def matcher(self, grammar: Grammar) -> Matcher:
        pieces = _Pieces(grammar.vocabulary)
        try:
            compiled = self._compiled(pieces, grammar.lark)
        except (ValueError, RecursionError) as error:
            raise _refusal(str(error)) from None
        with self._lock:
            return Matcher(compiled.deep_copy(), pieces.eos_token_id)

    def _compile(self, pieces: "_Pieces", lark: str) -> LLMatcher:
        with self._lock:  # a burst of first requests builds one tokenizer, not one each
            tokenizer = self._tokenizer(pieces)
        matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some faults show only here
        if problems := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise ValueError(problems)
        return matcher


class _Pieces:
    """A vocabulary in the shape that llguidance reads, equal to another by identity.

    End ids differ from job to job, so llguidance gets an end token of its own, past the last id.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.eos_token_id = len(vocabulary.pieces)

    def __hash__(self) -> int:
        return id(self.vocabulary)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pieces) and other.vocabulary is self.vocabulary

    @property
    def tokens(self) -> list[bytes]:
        return [*self.vocabulary.pieces, b"<end>"]

    @property
    def special_token_ids(self) -> list[int]:
        return [*self.vocabulary.special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants an encoder, but needs it only to force tokens."""
        return []


def _tokenizer(pieces: _Pieces) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(pieces), slices=LLTokenizer.json_slices())


def _refusal(reason: str) -> BadRequestError:
    # llguidance's place in its own grammar, and its quote of that, would only confuse.
    summary = re.sub(r"^at \d+.*?JSON schema: |\s+1 \| .*|<non-verbose/>", "", reason, flags=re.S)
    summary = summary.replace("NoExtensionBias", "no text fits it")
    summary = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf.", " ".join(summary.split()))[:300]
    return UnsupportedError(
        f"The JSON schema cannot be enforced: {summary}", param="response_format"
    )
