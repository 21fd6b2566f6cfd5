"""`POST /v1/chat/completions`."""

from typing import Self

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.dialect import (
    SSE_OR_JSON,
    TemplateFields,
    adapter_named,
    model_events,
    sse_reply,
)
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.fields.chat import Messages
from tokenline.api.fields.text import ID_BYTES
from tokenline.api.openai import envelope, logprobs
from tokenline.api.openai.envelope import OpenAIFields
from tokenline.api.replies import Json, json_reply, json_size
from tokenline.events import Completion, Delta, ToolCallDelta, collect
from tokenline.request import Request

router = APIRouter(route_class=ParsedRoute)


class ChatBody(OpenAIFields, TemplateFields):
    """A request for the assistant's next message."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]
        }
    )
    no_ops = {**OpenAIFields.no_ops, "add_special_tokens": [False]}

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0, description="Wins over max_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def to_request(self, adapter: str | None) -> Request:
        limit = self.max_completion_tokens
        return self.build_request(
            adapter=adapter,
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            **self.chat_fields(self.messages),
            **self.text_fields(),
        )


@router.post("/v1/chat/completions", responses=SSE_OR_JSON)
async def create_chat_completion(body: ChatBody, exchange: CurrentExchange) -> Response:
    """Write the assistant's next message."""
    adapter = adapter_named(body.model, exchange.engine)
    request = await exchange.run(lambda: body.to_request(adapter))
    events = model_events(exchange, request, is_whole=not body.stream)
    if not body.stream:
        whole = await collect(events)
        size = (
            json_size(whole.choices)
            + ID_BYTES * len(whole.start.prompt_ids) * body.return_token_ids
        )
        return await json_reply(size, lambda: _whole(whole, body))
    # The SDK's stream helper needs to meet the choices in the order of their indexes.
    openers = (
        _choice(Delta(index, 0, "", ()), body, delta={"role": "assistant", "content": ""})
        for index in range(body.n)
    )
    begun: set[tuple[int, int]] = set()
    return sse_reply(
        envelope.chunks(
            events,
            "chat.completion.chunk",
            body.stream_options,
            lambda delta: _streamed_choice(delta, body, begun),
            openers,
            prompt_ids=body.return_token_ids,
        )
    )


def _whole(whole: Completion, body: ChatBody) -> Json:
    reply = envelope.head(whole.start, "chat.completion") | {
        "choices": [_choice(choice, body, message=_message(choice)) for choice in whole.choices],
        "usage": envelope.usage(whole.usage),
    }
    if body.return_token_ids:
        reply["prompt_token_ids"] = whole.start.prompt_ids
    if body.prompt_logprobs is not None and (entries := whole.choices[0].prompt_logprobs):
        reply["prompt_logprobs"] = logprobs.for_vllm_prompt(entries, body.prompt_logprobs)
    return reply


def _message(choice: Delta) -> Json:
    message = {"role": "assistant", "content": choice.text, "refusal": None} | _reasoning(choice)
    if choice.tool_calls:
        message |= {"content": choice.text or None, "tool_calls": [*map(_call, choice.tool_calls)]}
    return message


def _streamed_choice(delta: Delta, body: ChatBody, begun: set[tuple[int, int]]) -> Json:
    """`begun` holds the calls seen so far, by choice: clients join repeated ids and names."""
    fields = _reasoning(delta)
    if delta.text:
        fields["content"] = delta.text
    for call in delta.tool_calls:
        key = delta.index, call.index
        part = {"function": {"arguments": call.arguments}} if key in begun else _call(call)
        fields.setdefault("tool_calls", []).append({"index": call.index} | part)
        begun.add(key)
    return _choice(delta, body, delta=fields)


def _choice(source: Delta, body: ChatBody, /, **content: Json) -> Json:
    return {
        "index": source.index,
        **content,
        "logprobs": None if source.logprobs is None else logprobs.for_chat(source.logprobs),
        **envelope.choice_ending(source, body),
    }


def _call(call: ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _reasoning(delta: Delta) -> Json:
    """OpenAI's API has no such field, and clients are split between these two names."""
    names = ("reasoning", "reasoning_content") if delta.reasoning else ()
    return dict.fromkeys(names, delta.reasoning)
