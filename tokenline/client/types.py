"""The request fields that `Client` and `LLM` take, and the events and replies that they return."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

from tokenline.events import Delta, Done, Usage, join_choices

Prompt = str | Sequence[int] | None


class Fields(TypedDict, total=False):
    """The fields of `POST /v1/stream` other than `prompt`. `None` leaves one unset."""

    messages: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    adapter: str | Mapping[str, float] | None
    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None
    include_reasoning: bool | None
    thinking: bool | None
    structured_outputs: Mapping[str, Any] | None
    suffix: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    return_token_ids: bool | None
    user: str | None
    cache_salt: str | None
    resumable: bool | None


def encode_body(prompt: Prompt, fields: Fields) -> bytes:
    """The request as JSON. It is ASCII, so that a lone surrogate reaches the server's check."""
    return json.dumps({"prompt": prompt, **fields}, default=_as_json_type).encode()


def _as_json_type(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a field holds a {type(value).__name__}, which is not JSON")


@dataclass(frozen=True, slots=True)
class Start:
    """A stream's first event: the request has been checked and accepted."""

    id: str
    model: str
    adapter: str | dict[str, float] | None
    prompt_tokens: int
    ignored: tuple[str, ...] = ()  # the parts of the request's schemas that are not enforced
    adapter_digest: str | None = None  # of the weights that answer
    adapter_version: int | None = None
    prompt_token_ids: tuple[int, ...] | None = None  # with `return_token_ids`


Event = Start | Delta | Done


@dataclass(frozen=True)
class Reply:
    """A whole stream. Each choice is its deltas joined into one, with whole tool calls."""

    id: str
    model: str
    choices: Sequence[Delta]
    usage: Usage
    adapter_digest: str | None = None
    adapter_version: int | None = None
    prompt_token_ids: tuple[int, ...] | None = None

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Self:
        start, *rest = events
        assert isinstance(start, Start)
        choices, usage = join_choices(rest)
        return cls(
            start.id,
            start.model,
            choices,
            usage,
            adapter_digest=start.adapter_digest,
            adapter_version=start.adapter_version,
            prompt_token_ids=start.prompt_token_ids,
        )
