"""`POST /v1/completions`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Self

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.body import expecting
from tokenline.api.dialect import SSE_OR_JSON, adapter_named, model_events, sse_reply
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.fields.generation import TokenIds
from tokenline.api.fields.output_format import FormatFields
from tokenline.api.fields.text import ID_BYTES
from tokenline.api.legacy import vllm_demo
from tokenline.api.openai import envelope, logprobs
from tokenline.api.openai.envelope import OpenAIFields
from tokenline.api.openai.merge import merge
from tokenline.api.replies import Json, check_echo, json_reply, json_size
from tokenline.engine.offload import offload_unless_tiny
from tokenline.errors import BadRequestError
from tokenline.events import Delta, Event, Start, collect
from tokenline.request import Request

KIND = "text_completion"
router = APIRouter(route_class=ParsedRoute)


class CompletionBody(OpenAIFields, FormatFields):
    """A request to continue one prompt, or each of a list."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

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
    suffix: str = Field("", description="The text after the gap that the reply is to fill.")

    @model_validator(mode="after")
    def _check_suffix(self) -> Self:
        if self.suffix and self.echo:
            raise BadRequestError("echo cannot go with suffix", param="echo")
        return self

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        if prompt == []:
            raise BadRequestError("prompt is an empty list", param="prompt")
        is_one = isinstance(prompt, str) or isinstance(prompt[0], int)
        return [prompt] if is_one else prompt  # type: ignore[list-item, return-value]

    def to_request(self, adapter: str | None) -> Request:
        """What the requests of all its prompts share."""
        wanted = [self.prompt_logprobs, self.logprobs if self.echo else None]
        return self.build_request(
            adapter=adapter,
            logprobs=self.logprobs,
            prompt_logprobs=max((top for top in wanted if top is not None), default=None),
            **self.shared_fields(),
        )

    def shared_fields(self) -> Json:
        """Those that LlamaIndex's dialect takes too, as arguments for `build_request`."""
        return {"suffix": self.suffix, **self.format_fields(), **self.text_fields()}


@router.post("/v1/completions", responses=SSE_OR_JSON)
async def create_completion(
    body: CompletionBody, exchange: CurrentExchange, http: HttpRequest
) -> Response:
    """Continue a prompt, or each of a list. LlamaIndex's `VllmServer` gets its own dialect."""
    from_llamaindex = http.headers.get("user-agent") in vllm_demo.USER_AGENTS
    if from_llamaindex and body.model is None and isinstance(body.prompt, str):
        fields = body.shared_fields()
        request = await exchange.run(lambda: body.build_request(prompt=body.prompt, **fields))
        return await vllm_demo.answer(exchange, request, stream=body.stream)
    choices = _Choices(body, exchange)
    events = await choices.events()
    if body.stream:
        options, size = body.stream_options, choices.size_bytes
        return sse_reply(envelope.chunks(events, KIND, options, choices.render, size_bytes=size))
    whole = await collect(events)
    return await json_reply(
        sum(map(choices.size_bytes, whole.choices)),
        lambda: (
            envelope.head(whole.start, KIND)
            | {"choices": [*map(choices.render, whole.choices)]}
            | {"usage": envelope.usage(whole.usage)}
        ),
    )


class _Choices:
    """Runs a body's prompts, and renders each delta, or each choice joined into one."""

    def __init__(self, body: CompletionBody, exchange: Exchange) -> None:
        self._body = body
        self._exchange = exchange
        self._engine = exchange.engine
        self._prompts = body.prompts()
        self._adapter = adapter_named(body.model, self._engine)
        self._needs_texts = body.echo or body.logprobs is not None
        self._texts: list[str] = []  # by prompt
        self._ids: dict[int, Sequence[int]] = {}  # by prompt, as the model got them
        self._begun: set[int] = set()  # the choices that have had a delta
        self._offsets: dict[int, logprobs.TextOffsets] = {}  # by choice, from its first delta

    async def events(self) -> AsyncGenerator[Event, None]:
        body, count = self._body, len(self._prompts)
        if count > 1:
            self._engine.settings.check("max_n", count * body.n, "prompts times n", "prompt")
        if body.echo:  # prompts of ids are counted too, once they are known to be valid
            check_echo(sum(len(p) for p in self._prompts if isinstance(p, str)), body.n)
        shared = await self._exchange.run(lambda: body.to_request(self._adapter))
        streams = [self._run(i, replace(shared, prompt=p)) for i, p in enumerate(self._prompts)]
        events = merge(streams, body.n) if count > 1 else streams[0]
        return self._reading_prompts(events) if self._needs_texts else events

    async def _run(self, prompt_index: int, request: Request) -> AsyncGenerator[Event, None]:
        is_whole = not self._body.stream
        async with aclosing(model_events(self._exchange, request, is_whole=is_whole)) as events:
            async for event in events:
                if isinstance(event, Start):
                    self._ids[prompt_index] = event.prompt_ids
                yield event

    async def _reading_prompts(
        self, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Start):  # the prompts' ids have now been checked
                    # In a split, this leads to the version that the engine chose for the request.
                    caller, user = self._exchange.caller, self._body.user or event.id
                    self._codec = await self._engine.codec_for(self._adapter, caller, user)
                    await offload_unless_tiny(8 * len(event.prompt_ids), self._read_texts)
                yield event

    def _read_texts(self) -> None:
        for prompt_index, prompt in enumerate(self._prompts):
            if self._body.truncate_prompt_tokens and not self._body.suffix:
                prompt = list(self._ids[prompt_index])
            # A character that a prompt of ids only begins belongs to the reply.
            text = prompt if isinstance(prompt, str) else self._codec.decode(prompt, final=False)
            self._texts.append(text)
            check_echo(sum(map(len, self._texts)), self._body.n if self._body.echo else 1)

    def size_bytes(self, delta: Delta) -> int:
        body, size = self._body, json_size([delta])
        if delta.index not in self._begun:
            prompt_index = delta.index // body.n
            size += len(self._texts[prompt_index]) if body.echo else 0
            size += ID_BYTES * len(self._ids[prompt_index]) if body.return_token_ids else 0
        return size

    def render(self, delta: Delta) -> Json:
        choice = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            **envelope.choice_ending(delta, self._body),
        }
        if self._body.return_token_ids and delta.index not in self._begun:
            choice["prompt_token_ids"] = self._ids[delta.index // self._body.n]
        if self._needs_texts:
            choice |= self._with_prompt(delta)
        if (num_top := self._body.prompt_logprobs) is not None and delta.prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_vllm_prompt(delta.prompt_logprobs, num_top)
        self._begun.add(delta.index)
        return choice

    def _with_prompt(self, delta: Delta) -> Json:
        """The echo, and logprobs, whose offsets count the prompt even where it is not echoed."""
        body = self._body
        prompt = self._texts[delta.index // body.n]
        is_first = delta.index not in self._begun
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
