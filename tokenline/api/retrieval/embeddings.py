"""`POST /v1/embeddings`, as OpenAI's."""

import base64
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, cast

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, field_validator, model_validator

from tokenline.api.body import expecting
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.fields.generation import TokenIds
from tokenline.api.replies import json_reply
from tokenline.api.retrieval.fields import POOLING_OPTIONS, PoolingBody
from tokenline.pooling_contract import Vector
from tokenline.pooling_request import PoolingRequest, PoolingResult
from tokenline.text.pooling.conventions import INPUT_TYPES

_JSON_BYTES_PER_NUMBER = {"float": 21, "base64": 6}

Input = Annotated[
    str
    | Annotated[list[str], Field(fail_fast=True)]
    | TokenIds
    | Annotated[list[TokenIds], Field(fail_fast=True)],
    expecting("a string, a list of strings, a list of token ids, or a list of such lists"),
]

router = APIRouter(route_class=ParsedRoute)


class EmbeddingsBody(PoolingBody):
    """OpenAI's fields, and the ways in which other servers ask for a prompt or for truncation."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat sat on a mat."]}]})
    no_ops = {
        **POOLING_OPTIONS,
        "embed_dtype": ["float32"],
        "embedding_type": ["float"],
        "endianness": ["native", "little"],
        "late_chunking": [False],
        "messages": [],
        "normalize": [],
        "normalized": [],
        "output_dimension": [],
        "output_dtype": ["float"],
        "task": [],
    }

    input: Input
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only the first of each vector.")
    input_type: str | None = Field(None, description="query or document; it picks the prompt.")

    @field_validator("input")
    @classmethod
    def _check_not_empty(cls, value: Any) -> Any:
        if value == []:
            raise ValueError("should have at least one item")
        return value

    @field_validator("input_type")
    @classmethod
    def _check_input_type(cls, value: str) -> str:
        if value not in INPUT_TYPES:
            raise ValueError(f"should be one of {', '.join(INPUT_TYPES)}")
        return value

    @model_validator(mode="after")
    def _check_prompt_has_text(self) -> Self:
        if self.prompt_fields and not isinstance(self.inputs[0], str):
            raise ValueError(f"{self.prompt_fields[0]} needs an input that is text, and not ids")
        return self

    @property
    def inputs(self) -> Sequence[str] | Sequence[Sequence[int]]:
        is_single = isinstance(self.input, str) or isinstance(self.input[0], int)
        return cast(list[str] | list[list[int]], [self.input] if is_single else self.input)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, exchange: CurrentExchange) -> Response:
    """One vector for each input, in their order."""
    request = PoolingRequest(
        id=f"embd-{secrets.token_hex(16)}",
        task="embed",
        inputs=body.inputs,
        input_type=body.input_type,
        dimensions=body.dimensions,
        **body.request_fields(),
    )
    result = await exchange.pool(request)
    size_bytes = result.outputs.size * _JSON_BYTES_PER_NUMBER[body.encoding_format]
    return await json_reply(size_bytes, lambda: _reply(request, result, body.encoding_format))


def _reply(request: PoolingRequest, result: PoolingResult, encoding_format: str) -> dict[str, Any]:
    encode = _as_base64 if encoding_format == "base64" else _as_numbers
    return {
        "id": request.id,
        "object": "list",
        "model": result.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": encode(vector)}
            for index, vector in enumerate(result.outputs)
        ],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }


def _as_base64(vector: Vector) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _as_numbers(vector: Vector) -> memoryview:
    """It becomes a list, which is eight times as large, only while it is written."""
    return vector.data
