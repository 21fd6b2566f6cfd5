"""The routes under `/v1/responses`."""

from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi import Request as HttpRequest

from tokenline.api.dialect import SSE_OR_JSON, sse_reply
from tokenline.api.exchange import CurrentExchange, ParsedRoute
from tokenline.api.replies import Json, dump, json_reply
from tokenline.api.responses.fields import ResponseBody
from tokenline.api.responses.run import ResponseRun, no_response
from tokenline.api.responses.store import ResponseStore, StoredResponse
from tokenline.engine.offload import offload_unless_tiny
from tokenline.errors import BadRequestError, NotFoundError, shown

router = APIRouter(prefix="/v1/responses", tags=["Responses"], route_class=ParsedRoute)


async def _store(http: HttpRequest) -> ResponseStore:
    store: ResponseStore = http.app.state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]


async def _stored(response_id: str, store: Store, exchange: CurrentExchange) -> StoredResponse:
    if not (stored := store.get(response_id, exchange.caller)):
        raise no_response(response_id, "response_id")
    exchange.note_adapter_digest(stored.adapter_digest)
    return stored


Stored = Annotated[StoredResponse, Depends(_stored)]


@router.post("", responses=SSE_OR_JSON)
async def create_response(body: ResponseBody, exchange: CurrentExchange, store: Store) -> Response:
    """Write the assistant's next items: reasoning, a message, and calls."""
    run = ResponseRun(body, exchange, store)
    await run.prepare()
    if body.stream:
        return sse_reply(run.streamed())
    return await (run.in_background() if body.background else run.whole())


@router.post("/input_tokens")
async def count_input_tokens(body: ResponseBody, exchange: CurrentExchange, store: Store) -> Json:
    """The size of the prompt that the same body would give. It may be longer than the context."""
    run = ResponseRun(body, exchange, store)
    await run.prepare()
    return {"object": "response.input_tokens", "input_tokens": await run.count_input_tokens()}


@router.get("/{response_id}", responses=SSE_OR_JSON)
async def get_response(
    stored: Stored, stream: bool = False, starting_after: Annotated[int, Query(ge=-1)] = -1
) -> Response:
    """A response as it stands; with `stream`, its events after number `starting_after`."""
    if not stream:
        return await _as_it_stands(stored)
    if stored.events is None:
        raise BadRequestError(
            "the events of this response are not kept: it had neither stream nor background, or "
            "they were too large for TOKENLINE_RESPONSE_STORE_BYTES",
            param="stream",
        )
    return sse_reply(stored.events.read(starting_after, "starting_after"))


@router.post("/{response_id}/cancel")
async def cancel_response(stored: Stored, exchange: CurrentExchange) -> Response:
    """Stop a response, and return it with what it wrote. One that has ended stays as it is."""
    exchange.engine.cancel(stored.id, exchange.caller)
    await stored.ended.wait()
    return await _as_it_stands(stored)


@router.delete("/{response_id}")
async def delete_response(stored: Stored, exchange: CurrentExchange, store: Store) -> Json:
    """Forget a response, and stop it if it runs."""
    exchange.engine.cancel(stored.id, exchange.caller)
    store.remove(stored)
    return {"id": stored.id, "object": "response", "deleted": True}


@router.get("/{response_id}/input_items")
async def list_input_items(
    stored: Stored,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """One page of the items that a response read, with those of the responses that it continued."""

    def page() -> bytes:
        item_ids = list(islice(stored.items, stored.num_input_items))
        if order == "desc":
            item_ids.reverse()
        if after is not None and after not in item_ids:
            message = f"the input has no item {shown(after)}"
            raise NotFoundError(message, param="after", code="item_not_found")
        start = 0 if after is None else item_ids.index(after) + 1
        listed = item_ids[start : start + limit]
        first_id, last_id = (listed[0], listed[-1]) if listed else ("", "")
        has_more = start + limit < len(item_ids)
        head = {"object": "list", "first_id": first_id, "last_id": last_id, "has_more": has_more}
        data = b",".join(stored.items[item_id] for item_id in listed)  # each is JSON already
        return dump(head).encode().removesuffix(b"}") + b',"data":[' + data + b"]}"

    content = await offload_unless_tiny(stored.items_bytes, page)
    return Response(content, media_type="application/json")


async def _as_it_stands(stored: StoredResponse) -> Response:
    if isinstance(stored.state, bytes):
        return Response(stored.state, media_type="application/json")
    response = stored.state.response()  # on the event loop, where the writer changes
    return await json_reply(stored.body_bytes + stored.state.size_bytes, lambda: response)
