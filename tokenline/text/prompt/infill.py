"""Fill-in-the-middle: lays out the text before and after a gap as a code model was taught to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenline.text.prompt.encoder import Encoder
from tokenline.text.prompt.truncation import Truncation
from tokenline.text.vocabulary import TokenizerVocabulary

_SUFFIX_SHARE = 0.25  # of a truncated prompt, if the text before the gap could fill it all


@dataclass(frozen=True)
class _FimTokens:
    """One family's tokens."""

    prefix: str
    suffix: str
    middle: str | None  # None if the suffix comes first, and the model just goes on with the prefix
    ends: Sequence[str] = ()  # the model may end the middle with any of these that it has

    @property
    def markers(self) -> list[str]:
        return [*filter(None, (self.prefix, self.suffix, self.middle))]


_FIM_TOKENS = (
    _FimTokens(  # Qwen and CodeGemma
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    _FimTokens(  # StarCoder and Granite
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<fim_pad>", "<file_sep>")
    ),
    _FimTokens("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<|endoftext|>",)),  # SantaCoder
    _FimTokens("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),  # CodeLlama
    _FimTokens(  # DeepSeek
        "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<｜end▁of▁sentence｜>", "<|EOT|>")
    ),
    _FimTokens("[PREFIX]", "[SUFFIX]", None, ("[MIDDLE]",)),  # Codestral
)


class Infill:
    """Writes one model's prompts for a gap. Both sides are a file's text, with no control token."""

    def __init__(
        self, family: _FimTokens, encoder: Encoder, vocabulary: TokenizerVocabulary
    ) -> None:
        self._family = family
        self._encoder = encoder
        tokens = [*family.markers, *family.ends]
        self._ids = {t: vocabulary.added_ids[t] for t in tokens if t in vocabulary.added_ids}
        self.end_ids = frozenset(self._ids.values())
        # The encoder escapes only special tokens. A text is cut inside the spellings of the others.
        plain = [t for t, token_id in self._ids.items() if token_id not in vocabulary.special_ids]
        cuts = (f"(?<={re.escape(t[0])})(?={re.escape(t[1:])})" for t in plain)
        self._cuts = re.compile("|".join(cuts) or "(?!)")

    @classmethod
    def find(cls, encoder: Encoder, vocabulary: TokenizerVocabulary) -> "Infill | None":
        """Return the model's layout, or None if it has no tokens for fill-in-the-middle."""
        for family in _FIM_TOKENS:
            if all(marker in vocabulary.added_ids for marker in family.markers):
                return cls(family, encoder, vocabulary)
        return None

    def encode(self, prefix: str, suffix: str, max_tokens: int | None) -> list[int]:
        """Encode the prompt. To fit `max_tokens`, each side loses what is furthest from the gap."""
        family, ids, encoder = self._family, self._ids, self._encoder
        if max_tokens is None:
            before, after = self._text(prefix), self._inner_text(suffix)
        else:
            room = max(max_tokens - len(encoder.with_special_tokens([0] * len(family.markers))), 0)
            before = Truncation(room, keeps_end=True).encode(prefix, self._text, encoder)
            room_after = max(room - len(before), int(room * _SUFFIX_SHARE))
            after = Truncation(room_after, keeps_end=False).encode(
                suffix, self._inner_text, encoder
            )
            before = Truncation(room - len(after), keeps_end=True).cut(before)
        before, after = [ids[family.prefix], *before], [ids[family.suffix], *after]
        if family.middle is None:
            return encoder.with_special_tokens(after + before)
        return encoder.with_special_tokens([*before, *after, ids[family.middle]])

    def _text(self, text: str, *, is_inner: bool = False) -> list[int]:
        encoder, ids = self._encoder, []
        for index, part in enumerate(map(encoder.escape, self._cuts.split(text))):
            encode = encoder.encode_inner if is_inner or index else encoder.encode_escaped
            ids += encode(part)
        return ids

    def _inner_text(self, text: str) -> list[int]:
        return self._text(text, is_inner=True)
