"""What completions and chats share: some fields, and all of a reply around its choices."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from pydantic import Field, model_validator

from tokenline.api.body import Body
from tokenline.api.dialect import SSE_DONE, DialectSampling, sse, sse_rendered
from tokenline.api.exchange import Exchange
from tokenline.api.replies import json_size
from tokenline.engine import Engine
from tokenline.errors import NotFoundError, shown
from tokenline.events import Delta, Event, Start, Usage
from tokenline.request import Request

Json = dict[str, Any]


class StreamOptions(Body):
    accepted = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="Put the usage in every chunk.")


class OpenAIFields(DialectSampling):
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

    @model_validator(mode="after")
    def _check_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self


async def generate(
    exchange: Exchange, request: Request, body: OpenAIFields
) -> AsyncGenerator[Event, None]:
    """The engine's stream. It takes an unknown name for an adapter's; here it is a `model`."""
    try:
        async with aclosing(exchange.events(request, is_whole=not body.stream)) as events:
            async for event in events:
                yield event
    except NotFoundError:
        raise unknown_model(request.adapter, exchange.engine) from None


def unknown_model(name: object, engine: Engine) -> NotFoundError:
    message = f"model {shown(name)} is neither {shown(engine.model_name)} nor one of its adapters"
    return NotFoundError(message, param="model")


def head(start: Start, kind: str) -> Json:
    model = start.adapter or start.model
    return {"id": start.id, "object": kind, "created": int(time.time()), "model": model}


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
) -> AsyncGenerator[str, None]:
    """A chunk for each of `openers`, then for each delta, with one choice in it."""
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
                yield "".join(sse(chunk(opener)) for opener in openers)
            elif options.include_usage:
                yield sse(fields | {"choices": [], "usage": usage(event.usage)}) + SSE_DONE
            else:
                yield SSE_DONE
