"""Works out the bytes that each token id stands for.

A tokenizer does not say how its tokens spell bytes, so each known way is tried against the
tokenizer's own `decode`. If none agrees, the vocabulary is not `exact`: its pieces only approximate
the text, which then has to come from `decode` itself.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenline.text.failure import failing_as, tokenizer_error

_PROBE = 'She said: "don\'t" ,\tthen  left .\n東北季風 뷁🦩 café'
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()


def _is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


class TokenizerVocabulary:
    """The bytes, or "piece", of every token of a tokenizer.

    It implements `contract.Vocabulary`. It never changes once it is made, so threads may share it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        size = max(len(tokenizer), max(tokenizer.get_vocab().values()) + 1)
        tokens = [_token(tokenizer, token_id) for token_id in range(size)]
        self.special_ids = frozenset(
            {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        )
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        # Decoders treat the start of a text differently, so tokens are decoded after this one.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)

        added_pieces = {i: self._added_piece(i, token.content) for i, token in added.items()}
        added_pieces |= {i: _as_bytes(tokens[i], str.encode) for i in self.special_ids}
        self.exact = True
        for read in (_byte_level, _sentencepiece):
            self.pieces = [
                added_pieces.get(i) or _as_bytes(token, read) for i, token in enumerate(tokens)
            ]
            if self._agrees_with_decode(skipped=set(added_pieces)):
                break
        else:
            self.exact = False
            self.pieces = [
                added_pieces.get(i) or (self._decode_mid_text([i]).encode() if token else b"")
                for i, token in enumerate(tokens)
            ]

    def piece(self, token_id: int) -> bytes:
        """Return a token's bytes, or none for an id past the last: models pad their embeddings."""
        return self.pieces[token_id] if 0 <= token_id < len(self.pieces) else b""

    def text_piece(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to a text. A special token adds none."""
        return b"" if token_id in self.special_ids else self.piece(token_id)

    def opening_piece(self, token_id: int) -> bytes:
        """Return what a token adds at the start of a text, where SentencePiece drops its space."""
        piece = self.text_piece(token_id)
        if piece.startswith(b" ") and _is_text(piece):
            return self.decode([token_id]).encode()
        return piece

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Decode with the tokenizer itself."""
        with failing_as(tokenizer_error):
            text: str = self._tokenizer.decode(
                list(ids), skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
            )
        return text

    def _decode_mid_text(self, ids: Sequence[int]) -> str:
        return self.decode([*self._anchor, *ids])[len(self.decode(self._anchor)) :]

    def _added_piece(self, token_id: int, spelling: str) -> bytes:
        # A byte-level decoder mangles an added token such as "é"; its spelling is what it means.
        text = self._decode_mid_text([token_id])
        return (spelling if "\ufffd" in text else text).encode()

    def _agrees_with_decode(self, skipped: set[int]) -> bool:
        """Check the pieces on tokens that split characters, and on all that are whole text."""
        probe = self._tokenizer.encode(_PROBE, add_special_tokens=False)
        whole = [
            i
            for i, piece in enumerate(self.pieces)
            if piece and i not in skipped and _is_text(piece)
        ]
        return all(
            self._decode_mid_text(ids)
            == b"".join(map(self.text_piece, ids)).decode(errors="replace")
            for ids in ([*probe, *self._anchor], [*whole, *self._anchor])
        )


def _token(tokenizer: Any, token_id: int) -> str | bytes | None:
    try:
        token: str | bytes | None = tokenizer.convert_ids_to_tokens(token_id)
    except (LookupError, ValueError):  # a gap between the learnt ids and the added ones
        return None
    return token


def _as_bytes(token: str | bytes | None, read: Callable[[str], bytes]) -> bytes:
    """Return a token's bytes. Tokenizers built on tiktoken give them as bytes already."""
    return token if isinstance(token, bytes) else read(token or "")
