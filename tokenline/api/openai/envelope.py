"""What completions and chats share: some fields, and all of a reply around its choices."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tokenline.api.body import Body
from tokenline.api.dialect import SSE_DONE, DialectSampling, finish_reason, sse, sse_rendered
from tokenline.api.fields.text import ID_BYTES, TextFields
from tokenline.api.replies import Json, dump, json_size
from tokenline.events import Delta, Event, Start, Usage


class StreamOptions(Body):
    """Where a stream reports its token counts."""

    accepted = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Put the usage in every chunk.")


class OpenAIFields(DialectSampling, TextFields):
    """The fields that both routes take."""

    accepted = (
        "metadata",
        "store",
        "safety_identifier",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )

    model: str | None = Field(None, description="The base model, by default, or an adapter.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    prompt_logprobs: int | None = Field(
        None, ge=0, description="How many alternatives for each token of the prompt, as in vLLM."
    )

    @field_validator("user", mode="before")
    @classmethod
    def _spell_user(cls, user: Any) -> str:
        """Some clients send a number or an object."""
        return user if isinstance(user, str) else dump(user)

    @model_validator(mode="after")
    def _check_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self


def head(start: Start, kind: str) -> Json:
    model = start.adapter or start.model
    return {"id": start.id, "object": kind, "created": int(time.time()), "model": model}


def choice_ending(delta: Delta, body: OpenAIFields) -> Json:
    """The fields that a choice has on both routes, after its content. Two of them are vLLM's."""
    fields: Json = {"finish_reason": finish_reason(delta)}
    if delta.stop_string is not None:
        fields["stop_reason"] = delta.stop_string
    if body.return_token_ids:
        fields["token_ids"] = delta.token_ids
    return fields


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
    }


async def chunks(
    events: AsyncGenerator[Event, None],
    kind: str,
    options: StreamOptions,
    render: Callable[[Delta], Json],
    openers: Iterable[Json] = (),
    size_bytes: Callable[[Delta], int] = lambda delta: json_size([delta]),
    *,
    prompt_ids: bool = False,
) -> AsyncGenerator[str, None]:
    """A chunk for each of `openers`, then for each delta, with one choice in it.

    `prompt_ids` puts them in the first of the openers' chunks.
    """
    fields: Json = {}
    prompt_tokens = completion_tokens = 0

    def chunk(choice: Json) -> Json:
        if options.include_usage and options.continuous_usage_stats:
            fields["usage"] = usage(Usage(prompt_tokens, 0, completion_tokens))
            for name in ("prompt_tokens_details", "completion_tokens_details"):
                del fields["usage"][name]  # known only at the end
        return fields | {"choices": [choice]}

    def rendered(delta: Delta) -> Json:
        return chunk(render(delta))

    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                completion_tokens += len(event.token_ids)
                yield await sse_rendered(size_bytes(event), partial(rendered, event))
            elif isinstance(event, Start):
                fields = head(event, kind) | ({"usage": None} if options.include_usage else {})
                prompt_tokens = len(event.prompt_ids)
                opening = [chunk(opener) for opener in openers]
                if prompt_ids:
                    first = opening.pop(0) | {"prompt_token_ids": event.prompt_ids}
                    yield await sse_rendered(ID_BYTES * prompt_tokens, first.copy)
                yield "".join(map(sse, opening))
            elif options.include_usage:
                yield sse(fields | {"choices": [], "usage": usage(event.usage)}) + SSE_DONE
            else:
                yield SSE_DONE
