"""`POST /v1/rerank`, `/v2/rerank` and `/rerank`. The reply has Cohere's fields and Jina's."""

import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, JsonValue

from tokenline.api.body import expecting
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.replies import json_reply
from tokenline.api.retrieval.fields import POOLING_OPTIONS, PoolingBody
from tokenline.errors import BadRequestError, shown
from tokenline.pooling_request import PoolingRequest, PoolingResult

MAX_RANK_FIELDS = 64
_JSON_BYTES_PER_RESULT = 64

# The reply may repeat an object, so it must be one that can be written as JSON. 1e999 cannot.
Document = Annotated[
    str | dict[str, JsonValue], expecting("a string or an object with no infinite number")
]

router = APIRouter(route_class=ParsedRoute)


class RerankBody(PoolingBody):
    """The fields of Cohere's two versions, of Jina's API and of vLLM's."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"query": "Who sat?", "documents": ["It rained.", "A cat sat on a mat."]}]
        }
    )
    no_ops = {
        **POOLING_OPTIONS,
        "max_chunks_per_doc": [],
        "max_doc_length": [],
        "relevant_spans": [],
        "return_embeddings": [False],
    }

    query: str
    documents: list[Document] = Field(min_length=1, fail_fast=True)
    top_n: int = Field(0, ge=0, description="Return only the best; 0 is all.")
    return_documents: bool | None = Field(None, description="Default: true, but not in /v2.")
    rank_fields: list[str] = Field(
        ["text"],
        min_length=1,
        max_length=MAX_RANK_FIELDS,
        description="What is read of a document that is an object.",
    )
    max_tokens_per_doc: int = Field(0, ge=0, description="Cut each document to this; 0 is off.")
    max_tokens_per_query: int = Field(0, ge=0, description="The same for the query.")

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            id=f"rerank-{secrets.token_hex(16)}",
            task="rerank",
            query=self.query,
            inputs=[self._text_of(i, document) for i, document in enumerate(self.documents)],
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
            **self.request_fields(truncates=self.max_tokens_per_doc > 0),
        )

    def _text_of(self, index: int, document: str | dict[str, Any]) -> str:
        """Several fields are read as lines of `name: value`."""
        if isinstance(document, str):
            return document
        values = {name: document.get(name) for name in self.rank_fields}
        for name, value in values.items():
            if not isinstance(value, str):
                param = f"documents[{index}]"
                message = f"{param} needs a string under {shown(name)}; see rank_fields"
                raise BadRequestError(message, param=param)
        if len(values) == 1:
            return str(document[self.rank_fields[0]])
        return "\n".join(f"{name}: {value}" for name, value in values.items())


@router.post("/rerank")
@router.post("/v1/rerank")
async def rerank(body: RerankBody, exchange: CurrentExchange) -> Response:
    """The documents by their relevance to the query, best first."""
    return await _rerank(body, exchange, returns_documents=body.return_documents is not False)


@router.post("/v2/rerank")
async def rerank_v2(body: RerankBody, exchange: CurrentExchange) -> Response:
    """The same, but the reply repeats the documents only if it is asked to."""
    return await _rerank(body, exchange, returns_documents=body.return_documents is True)


async def _rerank(body: RerankBody, exchange: Exchange, *, returns_documents: bool) -> Response:
    request = await exchange.run(body.to_request)
    result = await exchange.pool(request)
    size_bytes = _JSON_BYTES_PER_RESULT * len(body.documents)
    size_bytes += exchange.size_bytes if returns_documents else 0
    return await json_reply(size_bytes, lambda: _reply(request.id, body, result, returns_documents))


def _reply(
    request_id: str, body: RerankBody, result: PoolingResult, returns_documents: bool
) -> dict[str, Any]:
    scores: list[float] = result.outputs[:, 0].tolist()
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results = []
    for index in best_first[: body.top_n or None]:
        entry: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if returns_documents:
            document = body.documents[index]
            entry["document"] = {"text": document} if isinstance(document, str) else document
        results.append(entry)
    return {
        "id": request_id,
        "object": "list",
        "model": result.model,
        "results": results,
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        "meta": {"tokens": {"input_tokens": result.prompt_tokens}},
    }
