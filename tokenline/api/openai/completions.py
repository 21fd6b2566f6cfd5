"""`POST /v1/completions`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict, Field

from tokenline.api import vllm_demo
from tokenline.api.chat_fields import ResponseFormat
from tokenline.api.dialect import SSE_OR_JSON, adapter_named, finish_reason, sse_reply
from tokenline.api.fields import TokenIds, expecting
from tokenline.api.guards.body import ParsedRoute
from tokenline.api.openai import envelope, logprobs
from tokenline.api.openai.envelope import Json, OpenAIFields
from tokenline.api.openai.merge import merge
from tokenline.api.replies import CurrentEngine, json_reply
from tokenline.engine import Engine
from tokenline.errors import BadRequestError
from tokenline.events import Delta, Event, Start, collect

KIND = "text_completion"
router = APIRouter(route_class=ParsedRoute)


class CompletionBody(OpenAIFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})
    no_ops = {**OpenAIFields.no_ops, "suffix": [""], "add_special_tokens": [True]}

    prompt: Annotated[
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)],
        expecting("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = Field(False, description="Put the prompt, and its logprobs, before the reply.")
    logprobs: int | None = Field(None, ge=0, description="How many alternatives for each token.")
    response_format: ResponseFormat = ResponseFormat(type="text")

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        if prompt == []:
            raise BadRequestError("prompt is an empty list", param="prompt")
        is_one = isinstance(prompt, str) or isinstance(prompt[0], int)
        return [prompt] if is_one else prompt  # type: ignore[list-item, return-value]


@router.post("/v1/completions", responses=SSE_OR_JSON)
async def create_completion(
    body: CompletionBody, engine: CurrentEngine, http: HttpRequest
) -> Response:
    """Continue a prompt, or each of a list. LlamaIndex's `VllmServer` gets its own dialect."""
    from_llamaindex = http.headers.get("user-agent") in vllm_demo.USER_AGENTS
    if from_llamaindex and body.model is None and isinstance(body.prompt, str):
        schema = body.response_format.enforced_schema()
        request = body.build_request(prompt=body.prompt, json_schema=schema)
        return await vllm_demo.answer(engine, request, stream=body.stream)
    choices = _Choices(body, engine)
    if body.stream:
        return sse_reply(
            envelope.chunks(choices.events(), KIND, body.stream_options, choices.render)
        )
    whole = await collect(choices.events())
    return await json_reply(
        lambda: (
            envelope.head(whole.start, KIND)
            | {"choices": [*map(choices.render, whole.choices)]}
            | {"usage": envelope.usage(whole.usage)}
        )
    )


class _Choices:
    """Runs a body's prompts, and renders each delta, or each choice joined into one."""

    def __init__(self, body: CompletionBody, engine: Engine) -> None:
        self._body = body
        self._engine = engine
        self._prompts = body.prompts()
        self._adapter = adapter_named(body.model, engine)
        self._needs_texts = body.echo or body.logprobs is not None
        self._texts: list[str] = []  # by prompt
        self._offsets: dict[int, logprobs.TextOffsets] = {}  # by choice, from its first delta

    def events(self) -> AsyncGenerator[Event, None]:
        body, count = self._body, len(self._prompts)
        if count > 1:
            self._engine.settings.check("max_n", count * body.n, "prompts times n", "prompt")
        wanted = [body.prompt_logprobs, body.logprobs if body.echo else None]
        shared = body.build_request(
            adapter=self._adapter,
            logprobs=body.logprobs,
            prompt_logprobs=max((top for top in wanted if top is not None), default=None),
            json_schema=body.response_format.enforced_schema(),
        )
        streams = [
            envelope.generate(self._engine, replace(shared, prompt=p)) for p in self._prompts
        ]
        events = merge(streams, body.n) if count > 1 else streams[0]
        return self._reading_prompts(events) if self._needs_texts else events

    async def _reading_prompts(
        self, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Start):  # the prompts' ids have now been checked
                    self._codec = await self._engine.codec_for(self._adapter)
                    self._texts = await run_in_threadpool(list, map(self._text, self._prompts))
                yield event

    def _text(self, prompt: str | list[int]) -> str:
        # A character that a prompt of ids only begins belongs to the reply.
        return prompt if isinstance(prompt, str) else self._codec.decode(prompt, final=False)

    def render(self, delta: Delta) -> Json:
        choice = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": finish_reason(delta),
        }
        if self._needs_texts:
            choice |= self._with_prompt(delta)
        if (num_top := self._body.prompt_logprobs) is not None and delta.prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_vllm_prompt(delta.prompt_logprobs, num_top)
        return choice

    def _with_prompt(self, delta: Delta) -> Json:
        """The echo, and logprobs, whose offsets count the prompt even where it is not echoed."""
        body = self._body
        prompt = self._texts[delta.index // body.n]
        is_first = delta.index not in self._offsets
        echoes = body.echo and is_first
        echoed = (echoes and delta.prompt_logprobs) or ()
        if is_first:
            self._offsets[delta.index] = logprobs.TextOffsets(self._codec.vocabulary.special_ids)
        fields: Json = {"text": prompt + delta.text} if echoes else {}
        if body.logprobs is not None:
            entries, tracker = delta.logprobs or (), self._offsets[delta.index]
            offsets = tracker.through_prompt(echoed, prompt) if is_first else []
            offsets += tracker.follow(entries, delta.text, len(prompt) + delta.offset)
            fields["logprobs"] = logprobs.for_completion(
                [*echoed, *entries], offsets, body.logprobs, from_prompt=bool(echoed)
            )
        return fields
