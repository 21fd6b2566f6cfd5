"""The one event stream that every dialect renders: a `Start`, `Delta`s, then a `Done`.

A stream that fails raises a `TokenlineError` instead of its next event.
"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
EVENTS_PER_TURN = 64  # the most that one stream sends before it lets others use the event loop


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
    ignored: Sequence[str] = ()  # the parts of the request's schemas that are not enforced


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


@dataclass(frozen=True)
class Completion:
    """A whole reply. Each choice is its deltas joined into one, with whole tool calls."""

    start: Start
    choices: Sequence[Delta]
    usage: Usage


async def collect(events: AsyncGenerator[Event, None]) -> Completion:
    async with aclosing(events):
        start, *rest = [event async for event in events]
    assert isinstance(start, Start)
    return Completion(start, *join_choices(rest))


def join_choices(events: Iterable[object]) -> tuple[list[Delta], Usage]:
    """The choices and the usage, from what follows a stream's start."""
    deltas: dict[int, list[Delta]] = {}
    for event in events:
        if isinstance(event, Delta):
            deltas.setdefault(event.index, []).append(event)
        elif isinstance(event, Done):
            usage = event.usage
    return [_join(deltas[index]) for index in sorted(deltas)], usage


def _join(deltas: Sequence[Delta]) -> Delta:
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        for part in delta.tool_calls:
            calls.setdefault(part.index, []).append(part)
    has_logprobs = any(delta.logprobs is not None for delta in deltas)
    return replace(
        deltas[0],
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        finish_reason=deltas[-1].finish_reason,
        logprobs=[entry for d in deltas for entry in d.logprobs or ()] if has_logprobs else None,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in calls.values()
        ],
    )
