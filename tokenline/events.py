"""The one event stream that every dialect renders: a `Start`, `Delta`s, then a `Done`.

A stream that fails raises a `TokenlineError` instead of its next event.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token_id: int
    piece: bytes  # the token's own bytes, which may be part of a character
    logprob: float
    top: Sequence["TokenLogprob"] = ()

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """Part of a call. Each part has the id and the name; `arguments` are joined across parts."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Start:
    id: str
    model: str
    adapter: str | dict[str, float] | None
    prompt_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Delta:
    """One step of choice `index`. `offset` counts the code points of its text before `text`."""

    index: int
    offset: int
    text: str
    token_ids: Sequence[int]
    finish_reason: FinishReason | None = None
    logprobs: Sequence[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    # On a choice's first delta. The first token has no probability: its `logprob` is NaN.
    prompt_logprobs: Sequence[TokenLogprob] | None = None


@dataclass(frozen=True, slots=True)
class Done:
    usage: Usage


Event = Start | Delta | Done
