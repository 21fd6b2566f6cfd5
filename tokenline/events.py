"""The one event stream that every dialect renders: a `Start`, `Delta`s, then a `Done`.

A stream that fails raises a `TokenlineError` instead of its next event.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from io import StringIO
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
EVENTS_PER_TURN = 64  # the most that one stream sends before it lets others use the event loop


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability, with the likeliest tokens at its position in `top`."""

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
    """The token counts of one request."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # those of the completion's tokens that are between reasoning tags


@dataclass(frozen=True, slots=True)
class Start:
    """The first event of a stream: which model and adapter answer, and to what prompt."""

    id: str
    model: str
    adapter: str | dict[str, float] | None
    prompt_ids: Sequence[int]
    ignored: Sequence[str] = ()  # what the template left out, and the grammar does not enforce
    adapter_digest: str | None = None  # of the content that answers
    adapter_version: int | None = None  # if it is a stored adapter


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
    stop_string: str | None = None  # on the last delta, if that is what ended the choice


@dataclass(frozen=True, slots=True)
class Done:
    """The last event of a stream, after every choice has finished."""

    usage: Usage


Event = Start | Delta | Done


@dataclass(frozen=True)
class Completion:
    """A whole reply. Each choice is its deltas joined into one, with whole tool calls."""

    start: Start
    choices: Sequence[Delta]
    usage: Usage


async def collect(events: AsyncGenerator[Event, None]) -> Completion:
    """Read a stream to its end, and join it into a whole reply."""
    joiner = _Joiner()
    async with aclosing(events):
        start = await anext(events)
        async for event in events:
            joiner.add(event)
    assert isinstance(start, Start)
    return Completion(start, *joiner.result())


def join_choices(events: Iterable[object]) -> tuple[list[Delta], Usage]:
    """Join the events that follow a stream's `Start` into its choices and its usage."""
    joiner = _Joiner()
    for event in events:
        joiner.add(event)
    return joiner.result()


class _Joiner:
    """Joins events as they come, so that a long reply needs no second pass at its end."""

    def __init__(self) -> None:
        self._choices: dict[int, _Choice] = {}

    def add(self, event: object) -> None:
        if isinstance(event, Delta):
            if event.index not in self._choices:
                self._choices[event.index] = _Choice(event)
            self._choices[event.index].add(event)
        elif isinstance(event, Done):
            self._usage = event.usage

    def result(self) -> tuple[list[Delta], Usage]:
        return [self._choices[index].joined() for index in sorted(self._choices)], self._usage


class _Choice:
    """Joins the deltas of one choice."""

    def __init__(self, first: Delta) -> None:
        self._first = first
        self._text, self._reasoning = StringIO(newline=""), StringIO(newline="")
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] | None = None
        self._calls: dict[int, ToolCallDelta] = {}  # the first part of each
        self._arguments: dict[int, list[str]] = defaultdict(list)
        self._last = first

    def add(self, delta: Delta) -> None:
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self._token_ids += delta.token_ids
        self._last = delta
        if delta.logprobs is not None:
            self._logprobs = self._logprobs or []
            self._logprobs += delta.logprobs
        for part in delta.tool_calls:
            self._calls.setdefault(part.index, part)
            self._arguments[part.index].append(part.arguments)

    def joined(self) -> Delta:
        return replace(
            self._first,
            text=self._text.getvalue(),
            token_ids=self._token_ids,
            finish_reason=self._last.finish_reason,
            stop_string=self._last.stop_string,
            logprobs=self._logprobs,
            reasoning=self._reasoning.getvalue(),
            tool_calls=[
                replace(call, arguments="".join(self._arguments[index]))
                for index, call in self._calls.items()
            ],
        )
