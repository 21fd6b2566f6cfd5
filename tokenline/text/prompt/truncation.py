"""Cuts a prompt to a number of tokens, without tokenizing much more of it than is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tokenline.request import Request
from tokenline.text.prompt.encoder import Encoder

_CHARS_PER_TOKEN = 8  # a first guess, which is doubled until it is enough
_SPARE_TOKENS = 64  # those near a cut in the text may differ from the whole text's


@dataclass(frozen=True)
class Truncation:
    """How many tokens to keep, and from which end of the prompt."""

    num_tokens: int
    keeps_end: bool

    @classmethod
    def of(cls, request: Request, context_length: int, *, is_encoder_decoder: bool) -> Self | None:
        if (count := request.truncate_prompt_tokens) is None:
            return None
        if count == -1:  # as many as fit
            room = 1 if request.max_tokens is None else request.max_tokens  # for the reply
            if request.fit_max_tokens:
                room = min(room, context_length // 2)
            count = context_length - (0 if is_encoder_decoder else room)
        if count < 1:  # no prompt would fit, which the engine goes on to say
            count = context_length
        # One token over the context is enough to have the prompt refused.
        return cls(min(count, context_length + 1), keeps_end=request.truncation_side != "right")

    def cut(self, ids: list[int]) -> list[int]:
        if self.keeps_end:
            return ids[max(len(ids) - self.num_tokens, 0) :]
        return ids[: self.num_tokens]

    def encode(self, text: str, encode: Callable[[str], list[int]], encoder: Encoder) -> list[int]:
        """Return `cut(encode(text))`, but tokenize little more than the part that is kept."""
        enough = self.num_tokens + _SPARE_TOKENS
        num_chars = _CHARS_PER_TOKEN * enough
        while True:
            part = text[-num_chars:] if self.keeps_end else text[:num_chars]
            encoder.surely_exceeds(part, len(part))  # only to refuse a text of filler
            ids = encode(part)
            if len(ids) >= enough or len(part) == len(text):
                return self.cut(ids)
            num_chars *= 2
