"""The routes of OpenLLM 0.4, for `openllm-client`."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import BeforeValidator, ConfigDict, Field

from tokenline.api.body import expecting, field_names, unknown_field
from tokenline.api.dialect import (
    SSE,
    SSE_DONE,
    DialectBody,
    DialectSampling,
    finish_reason,
    sse_rendered,
    sse_reply,
)
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.fields.chat import Messages
from tokenline.api.fields.generation import StopString
from tokenline.api.fields.options import PROMPT_OPTIONS
from tokenline.api.replies import CurrentEngine, dump, finite, json_reply, json_size
from tokenline.engine.offload import offload
from tokenline.errors import BadRequestError, GoneError
from tokenline.events import Delta, Event, Start, TokenLogprob, collect
from tokenline.layout import choose_backend
from tokenline.request import Request

ADVISED_TIMEOUT_SECONDS = 3600  # the metadata must name one; the service cuts no reply short
_JSON_BYTES_PER_ID = 6

router = APIRouter(tags=["OpenLLM"], route_class=ParsedRoute)


class LlmConfig(DialectSampling):
    """The options of a generation, under transformers' names or vLLM's."""

    accepted = ("use_cache", "pad_token_id", "renormalize_logits", "remove_invalid_values")
    no_ops = {
        **DialectSampling.no_ops,
        **{f"output_{name}": [False] for name in ("attentions", "hidden_states", "scores")},
        **{name: [1] for name in ("num_beams", "num_beam_groups", "num_return_sequences")},
        **{name: [1] for name in ("typical_p", "encoder_repetition_penalty")},
        **{name: [0] for name in ("min_length", "epsilon_cutoff", "eta_cutoff")},
        **{name: [0] for name in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size")},
        "diversity_penalty": [0],
        "penalty_alpha": [0],
        **{name: [[]] for name in ("bad_words_ids", "force_words_ids", "suppress_tokens")},
        **{name: [] for name in ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id")},
        "max_time": [],
        "do_sample": [True],
    }

    max_new_tokens: int | None = Field(None, ge=1, description="Wins over max_tokens.")
    min_new_tokens: int = Field(0, ge=0)
    logprobs: int = Field(0, ge=0, description="How many alternatives; 0 is off.")
    prompt_logprobs: int = Field(0, ge=0, description="The same, for the prompt's tokens.")

    def _unknown_paths(self, data: dict[str, Any]) -> Iterator[str]:
        return super()._unknown_paths(_flatten(data))


def _flatten(config: Any) -> Any:
    """Move options out of the two groups in which OpenLLM prints them, and also accepts them."""
    for group in ("generation_config", "sampling_config"):
        if isinstance(config, dict) and isinstance(config.get(group), dict):
            config = {k: v for k, v in config.items() if k != group} | config[group]
    return config


class GenerationBody(DialectBody):
    """A prompt to continue, with its options in `llm_config`."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"prompt": "Once upon a time", "llm_config": {"max_new_tokens": 16}}]
        }
    )

    prompt: str
    llm_config: Annotated[LlmConfig, BeforeValidator(_flatten)] = LlmConfig.model_construct()
    stop: Annotated[
        StopString | Annotated[list[StopString], Field(fail_fast=True)],
        expecting("one or more strings, none empty"),
    ] = []
    adapter_name: str | None = None

    @classmethod
    def _check_names(cls, data: dict[str, Any]) -> None:
        for name in field_names(LlmConfig):
            if data.get(name) is not None and name not in field_names(cls):
                raise unknown_field(name, f"llm_config.{name}")
        super()._check_names(data)

    def to_request(self) -> Request:
        config = self.llm_config
        own_names = {
            "max_tokens": config.max_new_tokens,
            "min_tokens": config.min_new_tokens,
            "stop": self.stop,
        }
        config = config.model_copy(update={name: v for name, v in own_names.items() if v})
        return config.build_request(
            prompt=self.prompt,
            adapter=self.adapter_name,
            logprobs=config.logprobs,  # even 0 gives what `cumulative_logprob` sums
            prompt_logprobs=config.prompt_logprobs or None,
        )


class MessagesBody(DialectBody):
    """Messages to render with the chat template."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )
    no_ops = PROMPT_OPTIONS

    messages: Messages
    add_generation_prompt: bool = False


@router.post("/v1/generate")
async def generate(body: GenerationBody, exchange: CurrentExchange) -> Response:
    """Continue a prompt."""
    request = await exchange.run(body.to_request)
    whole = await collect(exchange.events(request, is_whole=True))
    outputs = _OutputRenderer(body, whole.start)
    return await json_reply(
        outputs.size_bytes(whole.choices), lambda: outputs.render(whole.choices)
    )


@router.post(
    "/v1/generate_stream", response_class=Response, responses={200: {"content": {SSE: {}}}}
)
async def generate_stream(body: GenerationBody, exchange: CurrentExchange) -> Response:
    """Continue a prompt, with one server-sent event for each step."""
    request = await exchange.run(body.to_request)
    if request.max_tokens == 0:  # the client reads the first id of every event
        raise BadRequestError("max_tokens must be at least 1 in a stream", param="max_tokens")
    return sse_reply(_chunks(exchange.events(request, is_whole=False), body))


@router.post("/v1/metadata")
async def metadata(engine: CurrentEngine) -> dict[str, Any]:
    """The model's name, and the default options, which the client sends back in `llm_config`."""
    defaults = LlmConfig.model_construct().model_dump(
        include={"max_new_tokens", "temperature", "top_p", "top_k"}
    ) | engine.defaults.model_dump(exclude_none=True, exclude={"max_new_tokens"})
    backend = choose_backend(engine.settings, engine.folder)
    return {
        "model_id": engine.model_name,
        "model_name": engine.model_name,
        "timeout": ADVISED_TIMEOUT_SECONDS,
        "backend": "pt" if backend == "pytorch" else backend,
        "configuration": dump({"generation_config": defaults}),
    }


@router.post("/v1/helpers/messages", response_class=PlainTextResponse)
async def render_messages(body: MessagesBody, exchange: CurrentExchange) -> Response:
    """The text that the model's chat template makes of the messages."""

    def to_request() -> Request:
        return Request(
            messages=[message.to_message(i) for i, message in enumerate(body.messages)],
            chat_template_kwargs={"add_generation_prompt": body.add_generation_prompt},
        )

    async with exchange.with_images(await exchange.run(to_request)) as request:
        chat = await offload(exchange.size_bytes, lambda: exchange.engine.codec.render(request))
    return PlainTextResponse(chat.text)


async def _chunks(
    events: AsyncGenerator[Event, None], body: GenerationBody
) -> AsyncGenerator[str, None]:
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Start):
                outputs = _OutputRenderer(body, event)
                yield ""
            elif not isinstance(event, Delta):
                yield SSE_DONE
            elif event.token_ids:
                yield await sse_rendered(
                    outputs.size_bytes([event]), partial(outputs.render, [event])
                )
            else:  # the client would crash on an event with no ids
                raise GoneError("the request was cancelled")


class _OutputRenderer:
    """Renders one request's deltas, and keeps the sums that run across them."""

    def __init__(self, body: GenerationBody, start: Start) -> None:
        self._body = body
        self._start = start
        self._num_open = body.llm_config.n
        self._cumulative_logprobs: dict[int, float] = defaultdict(float)

    def size_bytes(self, deltas: Sequence[Delta]) -> int:
        prompt_bytes = len(self._body.prompt) + _JSON_BYTES_PER_ID * len(self._start.prompt_ids)
        return prompt_bytes + json_size(deltas)

    def render(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        self._num_open -= sum(delta.finish_reason is not None for delta in deltas)
        scored = deltas[0].prompt_logprobs
        return {
            "prompt": self._body.prompt,
            "finished": not self._num_open,
            "outputs": [*map(self._output, deltas)],
            "prompt_token_ids": self._start.prompt_ids,
            "prompt_logprobs": chain([None], map(_by_id, scored[1:])) if scored else None,
            "request_id": self._start.id,
        }

    def _output(self, delta: Delta) -> dict[str, Any]:
        entries = delta.logprobs or ()
        self._cumulative_logprobs[delta.index] += sum(finite(entry.logprob) for entry in entries)
        return {
            "index": delta.index,
            "text": delta.text,
            "token_ids": delta.token_ids,
            "cumulative_logprob": self._cumulative_logprobs[delta.index],
            "logprobs": map(_by_id, entries) if self._body.llm_config.logprobs else None,
            "finish_reason": finish_reason(delta),
        }


def _by_id(entry: TokenLogprob) -> dict[int, float]:
    return {token.token_id: finite(token.logprob) for token in (entry, *entry.top)}
