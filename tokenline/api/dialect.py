"""What the dialects of other servers share: their spare fields, model names and SSE."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fastapi import Response
from pydantic import model_validator

from tokenline.api.chat_fields import ChatFields, ChatMessage
from tokenline.api.fields import Body
from tokenline.api.replies import dump
from tokenline.api.streaming import Chunks, Framing, StreamedReply
from tokenline.engine import Engine
from tokenline.errors import UnsupportedError, shown
from tokenline.events import Delta

SSE = "text/event-stream"
SSE_DONE = "data: [DONE]\n\n"
SSE_OR_JSON: dict[int | str, dict[str, Any]] = {200: {"content": {SSE: {}}}}

# vLLM's options that we lack, each with the values at which it does nothing.
VLLM_NO_OPS: Mapping[str, Sequence[Any]] = {
    "use_beam_search": [False],
    "length_penalty": [1],
    "early_stopping": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_stop_str_in_output": [False],
    # vllm-router adds these to the requests that it passes on.
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "return_logprob": [False],
    "separate_reasoning": [True],
    "stream_reasoning": [True],
    "include_reasoning": [True],
}


class DialectBody(Body):
    """A body that may hold fields of another server which we have no use for.

    `ignored` ones cannot change the output. Those in `no_ops` could, so they pass only at the
    values listed.
    """

    ignored: ClassVar[Sequence[str]] = ()
    no_ops: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_spare_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Making as many candidates as are returned leaves nothing to choose.
        no_ops = {**cls.no_ops, "best_of": [data.get("n") or 1]}
        for name, allowed in no_ops.items():
            if (value := data.get(name)) is not None and value not in allowed:
                advice = f"leave it out or send {dump(allowed[0])}" if allowed else "leave it out"
                message = f"{name} is not supported: {advice} (got {shown(value)})"
                raise UnsupportedError(message, param=name)
        return {k: v for k, v in data.items() if k not in no_ops and k not in cls.ignored}


class TemplateFields(ChatFields):
    """vLLM takes two of a chat template's arguments as fields of their own."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat_fields(self, messages: list[ChatMessage] | None) -> dict[str, Any]:
        names = {"add_generation_prompt", "continue_final_message"}
        kwargs = self.model_dump(include=names, exclude_none=True) | self.chat_template_kwargs
        return super().chat_fields(messages) | {"chat_template_kwargs": kwargs}


def adapter_named(model: str | None, engine: Engine) -> str | None:
    """A `model` field names the base model or an adapter."""
    return model if model and model != engine.model_name else None


def finish_reason(delta: Delta) -> str | None:
    """No other dialect knows `cancelled`; `length` also tells of a reply that was cut short."""
    return "length" if delta.finish_reason == "cancelled" else delta.finish_reason


def spelling(piece: bytes) -> str:
    """Parts of characters are written as OpenAI does, so that two of them stay two keys."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def sse(value: Any) -> str:
    return f"data: {dump(value)}\n\n"


def sse_reply(chunks: Chunks) -> Response:
    """No event has an `id:`, after which the OpenAI SDK would fail on the heartbeat."""
    framing = Framing(SSE, ": ping\n\n", lambda error, _: sse({"error": error.body()}))
    return StreamedReply(chunks, framing)
