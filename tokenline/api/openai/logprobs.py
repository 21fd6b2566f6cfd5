"""Log probabilities in the three shapes that clients read, and where each token is in the text.

The long arrays are iterators, so their items are made only as they are written.
"""

import codecs
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from tokenline.api.dialect import spelling
from tokenline.api.replies import finite
from tokenline.events import TokenLogprob


def token_logprob(entry: TokenLogprob) -> dict[str, Any]:
    """Return one token with its alternatives, as chats and Responses write it."""

    def token(of: TokenLogprob) -> dict[str, Any]:
        return {"token": spelling(of.piece), "logprob": finite(of.logprob), "bytes": [*of.piece]}

    return token(entry) | {"top_logprobs": [*map(token, entry.top)]}


def for_chat(entries: Sequence[TokenLogprob]) -> dict[str, Any]:
    return {"content": map(token_logprob, entries), "refusal": None}


def for_completion(
    entries: Sequence[TokenLogprob], offsets: list[int], num_top: int, *, from_prompt: bool
) -> dict[str, Any]:
    def top(entry: TokenLogprob) -> dict[str, float]:
        best: dict[str, float] = {}
        for other in (*entry.top[:num_top], entry):  # of two ids with one spelling, the likelier
            best.setdefault(spelling(other.piece), finite(other.logprob))
        return best

    unscored = [None] if from_prompt else []  # nothing comes before a prompt's first token
    scored = entries[len(unscored) :]
    return {
        "tokens": (spelling(entry.piece) for entry in entries),
        "token_logprobs": chain(unscored, (finite(entry.logprob) for entry in scored)),
        "top_logprobs": chain(unscored, map(top, scored)),
        "text_offset": iter(offsets),
    }


def for_vllm_prompt(
    entries: Sequence[TokenLogprob], num_top: int
) -> Iterator[dict[int, Any] | None]:
    """Return a prompt's logprobs in vLLM's shape.

    The rank of a token that is not among the alternatives is unknown, and so null.
    """

    def by_token_id(entry: TokenLogprob) -> dict[int, Any]:
        ranked = [(None, entry), *enumerate(entry.top[:num_top], 1)]
        return {
            t.token_id: {"logprob": finite(t.logprob), "rank": rank, "decoded_token": t.text}
            for rank, t in ranked
        }

    return chain([None], map(by_token_id, entries[1:]))


class TextOffsets:
    """Follows one choice's tokens through its prompt and reply, counting code points.

    A token that starts inside a character has that character's offset.
    """

    def __init__(self, special_ids: Collection[int]) -> None:
        self._position = 0
        self._special_ids = special_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def through_prompt(self, entries: Sequence[TokenLogprob], prompt: str) -> list[int]:
        # A tokenizer that normalises may have written more than the prompt holds.
        offsets = [min(offset, len(prompt)) for offset in self.follow(entries, prompt, 0)]
        self._position = len(prompt)
        return offsets

    def follow(self, entries: Sequence[TokenLogprob], text: str, text_offset: int) -> list[int]:
        """Return each token's offset, and move past the tokens.

        `text`, which begins at `text_offset`, shows what the tokenizer added or left out.
        """
        offsets = []
        for entry in entries:
            is_special = entry.token_id in self._special_ids
            if not is_special and not b"\x80" <= entry.piece < b"\xc0":
                self._position += len(self._decoder.decode(b"", final=True))  # a broken character
            offsets.append(self._position)
            here = self._position - text_offset
            if is_special:
                self._position += len(entry.text) if text.startswith(entry.text, here) else 0
                continue
            written = self._decoder.decode(entry.piece)
            if 0 <= here < len(text) and text[here] != " ":
                written = written.removeprefix(" ")  # the space that SentencePiece puts first
            self._position += len(written)
        return offsets
