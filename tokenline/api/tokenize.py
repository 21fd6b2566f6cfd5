"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from collections.abc import Sequence
from typing import Self

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict, Field, model_validator

from tokenline.api.chat_fields import Messages
from tokenline.api.dialect import TemplateFields, adapter_named, spelling
from tokenline.api.fields import Body, TokenIds
from tokenline.api.guards.body import ParsedRoute
from tokenline.api.replies import CurrentEngine, json_reply
from tokenline.errors import BadRequestError, shown
from tokenline.request import Request
from tokenline.text.codec import Codec

# Clients count a text's tokens to learn whether it fits, so it may be longer than the context.
MAX_TOKENS = 1 << 18

router = APIRouter(tags=["tokenizer"], route_class=ParsedRoute)


class TokenizeBody(TemplateFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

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


class DetokenizeBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 200]}]})

    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, engine: CurrentEngine) -> Response:
    """The ids that the model would be given for a prompt or for messages."""
    request = Request(prompt=body.prompt, **body.chat_fields(body.messages))
    codec = await engine.codec_for(adapter_named(body.model, engine))
    ids = await run_in_threadpool(_encode, codec, request, body, engine.info.context_length)
    return await json_reply(
        lambda: {
            "count": len(ids),
            "max_model_len": engine.info.context_length,
            "tokens": list(ids),
            "token_strs": (
                [spelling(codec.vocabulary.piece(i)) for i in ids]
                if body.return_token_strs
                else None
            ),
        }
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, engine: CurrentEngine) -> Response:
    """The text of some ids, with special tokens spelled out."""
    codec = await engine.codec_for(adapter_named(body.model, engine))
    known = range(max(engine.info.vocab_size, len(codec.vocabulary.pieces)))
    if (stray := next((token for token in body.tokens if token not in known), None)) is not None:
        message = f"tokens holds the id {shown(stray)}, but ids run from 0 to {known[-1]}"
        raise BadRequestError(message, param="tokens")
    return await json_reply(lambda: {"prompt": codec.decode(body.tokens, keep_special=True)})


def _encode(codec: Codec, request: Request, body: TokenizeBody, context: int) -> Sequence[int]:
    if body.prompt == "" and body.add_special_tokens is False:
        return []  # the model would be given a begin token even so
    limit = max(MAX_TOKENS, context)
    try:
        return codec.encode(request, limit, add_special_tokens=body.add_special_tokens).ids
    except BadRequestError as error:
        if error.code != "context_length_exceeded":
            raise
        message = f"{error.param} is over the limit of {limit} tokens"
        raise BadRequestError(message, param=error.param, code="limit_exceeded") from None
