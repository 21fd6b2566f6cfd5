"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from collections.abc import Sequence
from typing import Self

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.dialect import DialectBody, TemplateFields, model_codec, spelling
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.fields.chat import Messages
from tokenline.api.fields.generation import TokenIds
from tokenline.api.fields.options import PROMPT_OPTIONS
from tokenline.api.replies import json_reply
from tokenline.contract import ModelInfo
from tokenline.engine.offload import offload
from tokenline.errors import BadRequestError, shown
from tokenline.request import Request
from tokenline.text.codec import Codec

# Clients count a text's tokens to learn whether it fits, so it may be longer than the context.
MAX_TOKENS = 1 << 18
MAX_CHARS_PER_TOKEN = 8  # about twice what prose or code has

router = APIRouter(tags=["tokenizer"], route_class=ParsedRoute)


class TokenizeBody(TemplateFields, DialectBody):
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
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 200]}]})
    no_ops = {"adapter": [], "adapter_name": [], "skip_special_tokens": [False]}

    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, exchange: CurrentExchange) -> Response:
    """The ids that the model would be given for a prompt or for messages."""
    info = exchange.engine.info
    codec = await model_codec(exchange, body.model)
    ids = await offload(exchange.size_bytes, lambda: _encode(codec, body, info))
    spellings = map(spelling, map(codec.vocabulary.piece, ids))
    return await json_reply(
        len(ids) * (24 if body.return_token_strs else 6),
        lambda: {
            "count": len(ids),
            "max_model_len": info.context_length,
            "tokens": ids,
            "token_strs": spellings if body.return_token_strs else None,
        },
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, exchange: CurrentExchange) -> Response:
    """The text of some ids, with special tokens spelled out."""
    engine = exchange.engine
    if len(body.tokens) > (limit := max(MAX_TOKENS, engine.info.context_length)):
        raise _over_limit("tokens", f"{limit} tokens")
    codec = await model_codec(exchange, body.model)
    text = await exchange.run(lambda: _decode(codec, body.tokens, engine.info.vocab_size))
    return await json_reply(len(text), lambda: {"prompt": text})


def prompt_ids(
    codec: Codec, request: Request, info: ModelInfo, *, add_special_tokens: bool | None = None
) -> Sequence[int]:
    """The ids of a request's prompt, which need not fit the context. Blocks."""
    limit = max(MAX_TOKENS, info.context_length)
    texts = [request.prompt, *(message["content"] for message in request.messages or ())]
    if sum(len(text or "") for text in texts) > (max_chars := MAX_CHARS_PER_TOKEN * limit):
        raise _over_limit("messages" if request.messages else "prompt", f"{max_chars} characters")
    try:
        return codec.encode(
            request, limit, add_special_tokens=add_special_tokens, runs_lark=info.runs_lark
        ).ids
    except BadRequestError as error:
        if error.code != "context_length_exceeded":
            raise
        raise _over_limit(error.param, f"{limit} tokens") from None


def _encode(codec: Codec, body: TokenizeBody, info: ModelInfo) -> Sequence[int]:
    request = Request(prompt=body.prompt, **body.chat_fields(body.messages))
    if body.prompt == "" and body.add_special_tokens is False:
        return []  # the model would be given a begin token even so
    return prompt_ids(codec, request, info, add_special_tokens=body.add_special_tokens)


def _decode(codec: Codec, ids: Sequence[int], vocab_size: int) -> str:
    known = range(max(vocab_size, len(codec.vocabulary.pieces)))
    if (stray := next((token for token in ids if token not in known), None)) is not None:
        message = f"tokens holds the id {shown(stray)}, but ids run from 0 to {known[-1]}"
        raise BadRequestError(message, param="tokens")
    return codec.decode(ids, keep_special=True)


def _over_limit(param: str | None, limit: str) -> BadRequestError:
    message = f"{param} is over the limit of {limit}"
    return BadRequestError(message, param=param, code="limit_exceeded")
