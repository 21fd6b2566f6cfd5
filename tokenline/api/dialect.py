"""What the dialects of other servers share: their unknown fields, model names and SSE."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from itertools import islice
from typing import Any, Self

from fastapi import Response
from pydantic import Field, model_validator

from tokenline.api.body import Body, field_names, unknown_field
from tokenline.api.exchange import Exchange
from tokenline.api.fields.chat import ChatFields, ChatMessage
from tokenline.api.fields.generation import SamplingFields
from tokenline.api.fields.options import GENERATION_OPTIONS
from tokenline.api.fields.typos import intended_field
from tokenline.api.replies import dump, dump_rendered
from tokenline.api.streaming import Chunks, Framing, StreamedReply
from tokenline.engine import Engine
from tokenline.errors import NotFoundError, UnsupportedError, shown
from tokenline.events import Delta, Event
from tokenline.request import Request
from tokenline.text.codec import Codec

SSE = "text/event-stream"
SSE_DONE = "data: [DONE]\n\n"
SSE_OR_JSON: dict[int | str, dict[str, Any]] = {200: {"content": {SSE: {}}}}

MAX_SPELL_CHECKS = 32


class DialectBody(Body):
    """The body of another server's API. An unknown field is ignored, unless it looks misspelt."""

    is_strict = False
    no_ops = GENERATION_OPTIONS

    @classmethod
    def _check_names(cls, data: dict[str, Any]) -> None:
        super()._check_names(data)
        for name in islice(cls._unknown_names(data), MAX_SPELL_CHECKS):
            if name not in GENERATION_OPTIONS and (meant := intended_field(name, cls._options())):
                raise unknown_field(name, meant)

    @classmethod
    def _options(cls) -> Iterator[str]:
        yield from field_names(cls)
        yield from cls.no_ops


class DialectSampling(SamplingFields, DialectBody):
    """The sampling fields, as the other servers take them."""

    best_of: int | None = Field(None, description="Only the value of n, which changes nothing.")

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, self.n):
            advice = f"leave it out or send {self.n} (got {shown(self.best_of)})"
            raise UnsupportedError(f"best_of is not supported: {advice}", param="best_of")
        return self


class TemplateFields(ChatFields):
    """The chat fields, and the two arguments of a template that vLLM takes as fields."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_fields(self, messages: list[ChatMessage] | None) -> dict[str, Any]:
        names = {"add_generation_prompt", "continue_final_message"}
        kwargs = self.model_dump(include=names, exclude_none=True) | self.chat_template_kwargs
        return super().chat_fields(messages) | {"chat_template_kwargs": kwargs}


def adapter_named(model: str | None, engine: Engine) -> str | None:
    """Return the adapter that a `model` field names, or None for a name of the base model."""
    return model if model and model not in engine.settings.model_names else None


def unknown_model(name: object, engine: Engine) -> NotFoundError:
    """Make the 404 for a model. It lists no adapters, as they could be another tenant's."""
    message = f"model {shown(name)} is neither {shown(engine.model_name)} nor one of its adapters"
    return NotFoundError(message, param="model")


async def model_events(
    exchange: Exchange, request: Request, *, is_whole: bool
) -> AsyncGenerator[Event, None]:
    """Yield the engine's events, and report an unknown adapter as an unknown `model`."""
    try:
        async with aclosing(exchange.events(request, is_whole=is_whole)) as events:
            async for event in events:
                yield event
    except NotFoundError:
        raise unknown_model(request.adapter, exchange.engine) from None


async def model_codec(exchange: Exchange, model: str | None) -> Codec:
    """The tokenizer and the template of what a `model` field names."""
    engine = exchange.engine
    try:
        return await engine.codec_for(adapter_named(model, engine), exchange.caller)
    except NotFoundError:
        raise unknown_model(model, engine) from None


def finish_reason(delta: Delta) -> str | None:
    """Return a delta's finish reason in OpenAI's words.

    No other dialect knows `cancelled`; `length` also tells of a reply that was cut short.
    """
    return "length" if delta.finish_reason == "cancelled" else delta.finish_reason


def spelling(piece: bytes) -> str:
    """Return a token's bytes as text.

    Parts of characters are written as OpenAI does, so that two of them stay two keys.
    """
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def sse(value: Any) -> str:
    return f"data: {dump(value)}\n\n"


async def sse_rendered(size_bytes: int, render: Callable[[], Any]) -> str:
    return f"data: {await dump_rendered(size_bytes, render)}\n\n"


def sse_reply(chunks: Chunks) -> Response:
    """Stream the chunks as server-sent events.

    No event has an `id:`, after which the OpenAI SDK would fail on the heartbeat.
    """
    framing = Framing(SSE, ": ping\n\n", lambda error, _: sse({"error": error.body()}))
    return StreamedReply(chunks, framing)
