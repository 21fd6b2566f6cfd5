"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from collections.abc import Sequence
from typing import Self

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.dialect import DialectBody, TemplateFields, model_codec, spelling
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.fields.chat import Messages
from tokenline.api.fields.generation import TokenIds
from tokenline.api.fields.options import PROMPT_OPTIONS
from tokenline.api.replies import json_reply
from tokenline.catalog import wrong_task
from tokenline.contract import ModelInfo
from tokenline.engine.offload import offload
from tokenline.engine.pooling_model import PoolingModel
from tokenline.errors import BadRequestError, shown
from tokenline.request import Request, parts_of
from tokenline.text.codec import Codec
from tokenline.text.pooling.codec import PoolingCodec

# Clients count a text's tokens to learn whether it fits, so it may be longer than the context.
MAX_TOKENS = 1 << 18
MAX_CHARS_PER_TOKEN = 8  # about twice what prose or code has

router = APIRouter(tags=["tokenizer"], route_class=ParsedRoute)


class TokenizeBody(TemplateFields, DialectBody):
    """A prompt or a chat, to be turned into token ids."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})
    no_ops = PROMPT_OPTIONS

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="Default: for a prompt only.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("exactly one of prompt and messages is needed")
        return self


class DetokenizeBody(DialectBody):
    """Token ids, to be turned into text."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 200]}]})
    no_ops = {"adapter": [], "adapter_name": [], "skip_special_tokens": [False]}

    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, exchange: CurrentExchange) -> Response:
    """The ids that the model would be given for a prompt or for messages."""
    if model := _pooling_model(exchange, body.model):
        return await _tokenize_for_pooling(body, exchange, model.codec)
    codec = await model_codec(exchange, body.model)
    request = await exchange.run(
        lambda: Request(prompt=body.prompt, **body.chat_fields(body.messages))
    )
    ids: Sequence[int] = []
    # A model would be given a begin token even for an empty prompt with no special tokens.
    if body.prompt != "" or body.add_special_tokens is not False:
        ids = await prompt_ids(exchange, codec, request, add_special_tokens=body.add_special_tokens)
    return await _tokens_reply(body, ids, codec, exchange.engine.info.context_length)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, exchange: CurrentExchange) -> Response:
    """The text of some ids, with special tokens spelled out."""
    engine = exchange.engine
    model = _pooling_model(exchange, body.model)
    info = model.info if model else engine.info
    if len(body.tokens) > (limit := max(MAX_TOKENS, info.context_length)):
        raise _over_limit("tokens", f"{limit} tokens")
    codec = model.codec if model else await model_codec(exchange, body.model)
    text = await exchange.run(lambda: _decode(codec, body.tokens, info.vocab_size))
    return await json_reply(len(text), lambda: {"prompt": text})


async def prompt_ids(
    exchange: Exchange, codec: Codec, request: Request, *, add_special_tokens: bool | None = None
) -> Sequence[int]:
    """Return the ids of a request's prompt, with its images' ids. It need not fit the context."""
    info = exchange.engine.info
    async with exchange.with_images(request) as loaded:
        return await offload(
            exchange.size_bytes, lambda: _encode(codec, loaded, info, add_special_tokens)
        )


def _pooling_model(exchange: Exchange, name: str | None) -> PoolingModel | None:
    """The embedding or rerank model, if it has that name, or if none is given and it is `MODEL`."""
    engine = exchange.engine
    served = engine.catalog.named(name or engine.model_name)
    if served is None:
        engine.catalog.model_for("generate")  # only that model's adapters have tokenizers
    if served is None or served.task == "generate":
        return None
    return engine.pooling.models[served.task]


async def _tokenize_for_pooling(
    body: TokenizeBody, exchange: Exchange, codec: PoolingCodec
) -> Response:
    if (text := body.prompt) is None:
        raise wrong_task("an embedding or rerank model reads no messages; send a prompt")
    if len(text) > (max_chars := MAX_CHARS_PER_TOKEN * MAX_TOKENS):
        raise _over_limit("prompt", f"{max_chars} characters")
    adds_special = body.add_special_tokens is not False
    ids = await offload(
        exchange.size_bytes,
        lambda: codec.tokenize(text, MAX_TOKENS + 1, add_special_tokens=adds_special),
    )
    if len(ids) > MAX_TOKENS:
        raise _over_limit("prompt", f"{MAX_TOKENS} tokens")
    return await _tokens_reply(body, ids, codec, codec.max_tokens)


async def _tokens_reply(
    body: TokenizeBody, ids: Sequence[int], codec: Codec | PoolingCodec, context_length: int
) -> Response:
    spellings = map(spelling, map(codec.vocabulary.piece, ids))
    return await json_reply(
        len(ids) * (24 if body.return_token_strs else 6),
        lambda: {
            "count": len(ids),
            "max_model_len": context_length,
            "tokens": ids,
            "token_strs": spellings if body.return_token_strs else None,
        },
    )


def _encode(
    codec: Codec, request: Request, info: ModelInfo, add_special_tokens: bool | None
) -> Sequence[int]:
    limit = max(MAX_TOKENS, info.context_length)
    texts = [request.prompt or "", *parts_of(request.messages, str)]
    if sum(map(len, texts)) > (max_chars := MAX_CHARS_PER_TOKEN * limit):
        raise _over_limit("messages" if request.messages else "prompt", f"{max_chars} characters")
    try:
        return codec.encode(
            request, limit, add_special_tokens=add_special_tokens, runs_lark=info.runs_lark
        ).ids
    except BadRequestError as error:
        if error.code != "context_length_exceeded":
            raise
        raise _over_limit(error.param, f"{limit} tokens") from None


def _decode(codec: Codec | PoolingCodec, ids: Sequence[int], vocab_size: int) -> str:
    known = range(max(vocab_size, len(codec.vocabulary.pieces)))
    if (stray := next((token for token in ids if token not in known), None)) is not None:
        message = f"tokens holds the id {shown(stray)}, but ids run from 0 to {known[-1]}"
        raise BadRequestError(message, param="tokens")
    return codec.decode(ids, keep_special=True)


def _over_limit(param: str | None, limit: str) -> BadRequestError:
    message = f"{param} is over the limit of {limit}"
    return BadRequestError(message, param=param, code="limit_exceeded")
