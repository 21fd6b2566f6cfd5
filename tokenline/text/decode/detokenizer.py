"""Ids to text, one id at a time, with constant work for each. Text is never taken back."""

import codecs
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from tokenline.text.vocabulary import TokenizerVocabulary

_WINDOW_TOKENS = 8  # room for an unfinished character, and for what comes before it
_Utf8 = codecs.getincrementaldecoder("utf-8")


class Detokenizer(Protocol):
    """Turns one choice's ids into text, and holds back any unfinished character."""

    @property
    def is_mid_character(self) -> bool: ...

    def push(self, token_id: int) -> str:
        """Return the text that this id completes."""

    def flush(self) -> str:
        """End the text. An unfinished character becomes one U+FFFD."""


def detokenizer_after(vocabulary: TokenizerVocabulary, prompt_ids: Sequence[int]) -> Detokenizer:
    """Return a detokenizer that continues the prompt, even from the middle of a character."""
    kind = _ByteDetokenizer if vocabulary.exact else _WindowDetokenizer
    detokenizer = kind(vocabulary)
    last_ids = list(islice(filter(vocabulary.text_piece, reversed(prompt_ids)), _WINDOW_TOKENS))
    for token_id in reversed(last_ids):
        detokenizer.push(token_id)
    return detokenizer


def decode(
    vocabulary: TokenizerVocabulary, ids: Sequence[int], *, keep_special: bool, final: bool
) -> str:
    """Decode ids at once. Unless `final` is set, an unfinished last character is left out."""
    ids = list(filter(vocabulary.piece if keep_special else vocabulary.text_piece, ids))
    if not vocabulary.exact or not ids:
        text = vocabulary.decode(ids, keep_special=keep_special)
        return text if final else text.removesuffix("\ufffd")
    first = vocabulary.piece if ids[0] in vocabulary.special_ids else vocabulary.opening_piece
    data = first(ids[0]) + b"".join(map(vocabulary.piece, ids[1:]))
    return _Utf8(errors="replace").decode(data, final)


class _ByteDetokenizer:
    """For an exact vocabulary: feeds each token's bytes to an incremental UTF-8 decoder."""

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        self._vocabulary = vocabulary
        self._utf8 = _Utf8(errors="replace")
        self._has_begun = False

    @property
    def is_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def push(self, token_id: int) -> str:
        piece = self._vocabulary.text_piece(token_id)
        if piece and not self._has_begun:
            self._has_begun = True
            piece = self._vocabulary.opening_piece(token_id)
        return self._utf8.decode(piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _WindowDetokenizer:
    """For any other vocabulary: decodes new ids after the last few, and takes the difference."""

    def __init__(self, vocabulary: TokenizerVocabulary) -> None:
        self._vocabulary = vocabulary
        self._sent: list[int] = []
        self._waiting: list[int] = []

    @property
    def is_mid_character(self) -> bool:
        return bool(self._waiting)

    def push(self, token_id: int) -> str:
        if not self._vocabulary.text_piece(token_id):
            return ""
        self._waiting.append(token_id)
        text = self._waiting_text()
        if text.endswith("\ufffd") and len(self._waiting) < _WINDOW_TOKENS:
            return ""
        # Groups of ids end between characters, so the window must not cut into the last one.
        self._sent, self._waiting = self._waiting, []
        return text

    def flush(self) -> str:
        text = self._waiting_text()
        self._waiting = []
        return text

    def _waiting_text(self) -> str:
        before = self._vocabulary.decode(self._sent)
        after = self._vocabulary.decode(self._sent + self._waiting)
        while not after.startswith(before):  # the decoder rewrote what was sent
            before = before[:-1]
        return after[len(before) :]
