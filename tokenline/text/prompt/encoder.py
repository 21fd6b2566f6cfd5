"""Text to ids, from any thread.

A fast tokenizer is called below transformers' wrapper, which rewrites its settings on each call
and so cannot be shared. Nothing here changes a tokenizer once it is set up.

Special tokens spelled in a user's strings must stay text. `escape` swaps each such spelling for a
number that no user can guess; the chat template runs on that; and `encode_escaped` takes only
the spellings that the template wrote as control tokens.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenline.errors import BadRequestError
from tokenline.text.vocabulary import TokenizerVocabulary

_CHUNK_CHARS = 16_384
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add to its tokens
# Filler, such as a run of spaces, is slow to tokenize and has too few tokens for a limit to stop.
_FILLER_CHARS_PER_TOKEN = 16
_MAX_FILLER_CHARS = 16 * _CHUNK_CHARS
_ANCHOR = "☺"  # no token joins it to the text after it

# Digits alone, which no template filter or normalizer changes. An id follows, in seven more.
_SECRET = str(10**29 + secrets.randbelow(10**29))
_STAND_IN = re.compile(_SECRET + r"(\d{7})")


def _stand_in(token_id: int) -> str:
    return f"{_SECRET}{token_id:07}"


_NO_TOKEN = 9_999_999  # its stand-in is revealed as no text


def _any_of(words: Iterable[str]) -> str:
    """Return a regex shaped like a trie, so a thousand special tokens cost no more than one."""
    branches = [
        first and re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _unfinished_spellings(spellings: Iterable[str]) -> set[str]:
    """Return the strings that a template's own text could complete into a special token.

    These are each spelling's prefixes, and the part between its first and last characters. Any that
    starts like a word is left out, because templates compare words such as roles.
    """
    parts = set()
    for spelling in spellings:
        parts.add(spelling[1:-1])
        parts.update(spelling[:length] for length in range(1, len(spelling)))
    return {part for part in parts if part and not part[0].isalnum()}


class Encoder:
    """Tokenizes text, and keeps special tokens that a user spelled from being control tokens."""

    def __init__(self, tokenizer: Any, vocabulary: TokenizerVocabulary) -> None:
        self._tokenizer = tokenizer
        self._spellings = {i: vocabulary.piece(i).decode() for i in vocabulary.special_ids}
        self._special_ids = {spelling: i for i, spelling in self._spellings.items() if spelling}
        self._special = re.compile(f"({_any_of(self._special_ids)})")
        self._unfinished = _unfinished_spellings(self._special_ids)
        self._longest = max(map(len, self._unfinished), default=0)
        self._openers = re.compile(_any_of({part[0] for part in self._unfinished}))

        # Find the special tokens that the tokenizer puts before and after a text.
        bare = tokenizer.encode("a", add_special_tokens=False)
        with_special = tokenizer.encode("a", add_special_tokens=True)
        start = next(
            i for i in range(len(with_special) + 1) if with_special[i : i + len(bare)] == bare
        )
        self._prefix: list[int] = with_special[:start]
        self._suffix: list[int] = with_special[start + len(bare) :]

        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = False
            self._stand_in_backend, self._true_ids = _with_stand_ins(self._backend, vocabulary)
        adds_space = vocabulary.piece(bare[0]).startswith(b" ")
        self._anchor = _ANCHOR if adds_space else ""
        self._num_anchor_ids = len(self.encode(self._anchor))

    def encode(self, text: str) -> list[int]:
        """Tokenize, and take special spellings as control tokens. No token is added at the ends."""
        if self._backend is not None:
            return _tokenize(self._backend, text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Add the special tokens that go around a text, but never a second BOS token."""
        has_prefix = ids[: len(self._prefix)] == self._prefix
        return [*([] if has_prefix else self._prefix), *ids, *self._suffix]

    def surely_exceeds(self, text: str, max_tokens: int) -> bool:
        """Return whether a long text is over the limit, by counting only as far as the limit.

        The length alone proves nothing, as a normalizer may drop any number of characters. A text
        with too much filler is refused, even though it may fit.
        """
        if len(text) <= min(_CHUNK_CHARS + 4 * max_tokens, _MAX_FILLER_CHARS):
            return False
        at_least = filler_chars = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            count = len(self.encode(chunk))
            at_least += max(0, count - _TOKENS_PER_CUT)
            if at_least > max_tokens:
                return True
            if count * _FILLER_CHARS_PER_TOKEN < len(chunk):
                filler_chars += len(chunk)
            if filler_chars > _MAX_FILLER_CHARS:
                if at_least * len(text) > max_tokens * (start + len(chunk)):
                    return True  # at this rate; either way it is refused
                raise BadRequestError(
                    f"the text has over {_MAX_FILLER_CHARS} characters of filler, such as spaces, "
                    f"with more than {_FILLER_CHARS_PER_TOKEN} characters to a token",
                    code="limit_exceeded",
                )
        return False

    def escape(self, text: str) -> str:
        """Replace the special spellings in a user's text with stand-ins, for `encode_escaped`."""
        text = self._special.sub(lambda match: _stand_in(self._special_ids[match[0]]), text)
        # A template could finish a spelling, as `<parameter={{ key }}>` would `<|im_end|`.
        end = len(text.rstrip())
        starts = self._openers.finditer(text, max(end - self._longest, 0), end)
        if any(text[start.start() : end] in self._unfinished for start in starts):
            return text[:end] + _stand_in(_NO_TOKEN) + text[end:]
        return text

    def encode_escaped(self, text: str) -> list[int]:
        """As `encode`, but the spellings that `escape` replaced come back as plain text."""
        parts = self._special.split(text)  # text and the template's special tokens, in turn
        if self._backend is not None:
            parts[::2] = map(self._reveal, parts[::2])
            parts[1::2] = (_stand_in(self._special_ids[part]) for part in parts[1::2])
            return [
                token_id
                for i in _tokenize(self._stand_in_backend, "".join(parts))
                for token_id in self._true_ids.get(i) or self._as_text(i)
            ]
        ids = []
        for is_plain, group in groupby(parts, key=lambda part: _SECRET in part):
            run = self._reveal("".join(group))
            if is_plain:
                plain = self._tokenizer.encode(
                    run, add_special_tokens=False, split_special_tokens=True, verbose=False
                )
                ids += [token_id for i in plain for token_id in self._as_text(i)]
            else:
                ids += self.encode(run)
        return ids

    def encode_inner(self, text: str) -> list[int]:
        """As `encode_escaped`, without the space that SentencePiece puts at the start of a text."""
        return self.encode_escaped(self._anchor + text)[self._num_anchor_ids :]

    def _reveal(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self._spellings.get(int(match[1]), ""), text)

    def _as_text(self, token_id: int) -> list[int]:
        """Spell out a special token that came from plain text, as one can from a Unigram model."""
        if token_id not in self._spellings or token_id == self._tokenizer.unk_token_id:
            return [token_id]
        return list(self._tokenizer.convert_tokens_to_ids(list(self._spellings[token_id])))


def _tokenize(backend: Tokenizer, text: str) -> list[int]:
    # The batch call is the one that releases the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _with_stand_ins(
    backend: Tokenizer, vocabulary: TokenizerVocabulary
) -> tuple[Tokenizer, dict[int, list[int]]]:
    """Build a tokenizer on the same model that knows special tokens only by their stand-ins.

    Also return the true id of each of its added tokens.
    """
    rebuilt = Tokenizer(backend.model)
    rebuilt.normalizer, rebuilt.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = {
        token_id: AddedToken(
            _stand_in(token_id) if token_id in vocabulary.special_ids else token.content,
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )
        for token_id, token in backend.get_added_tokens_decoder().items()
    }
    rebuilt.add_tokens(list(added.values()))
    new_ids = {token.content: i for i, token in rebuilt.get_added_tokens_decoder().items()}
    return rebuilt, {new_ids[token.content]: [i] for i, token in added.items()}
