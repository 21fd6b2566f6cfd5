"""`GET /v1/models`: the base model's names, then the adapters that the caller may use.

Anthropic's API has the same routes, so its clients get the listing in their own shape.
"""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi import Request as HttpRequest

from tokenline.api.anthropic.errors import speaks_anthropic
from tokenline.api.anthropic.models import Paging, model_info, page
from tokenline.api.dialect import unknown_model
from tokenline.api.exchange import CurrentExchange
from tokenline.engine import Engine

_STARTED = int(time.time())
router = APIRouter()


@router.get("/v1/models")
async def list_models(
    http: HttpRequest, exchange: CurrentExchange, paging: Annotated[Paging, Query()]
) -> dict[str, Any]:
    """The names that `model` may take."""
    engine = exchange.engine
    entries = await engine.adapter_entries(exchange.caller)
    adapters = [entry.name for entry in entries if entry.takes_requests]
    names = dict.fromkeys([*engine.settings.model_names, *adapters])
    models = [_entry(name, engine, http) for name in names]
    if speaks_anthropic(http.scope):
        return page(models, paging)
    return {"object": "list", "data": models}


@router.get("/v1/models/{model:path}")
async def retrieve_model(
    model: str, http: HttpRequest, exchange: CurrentExchange
) -> dict[str, Any]:
    """One entry of the list, or that of an adapter's version, as in `name@2`."""
    engine = exchange.engine
    is_base = model in engine.settings.model_names
    if not is_base and not await engine.adapters.has(model, exchange.caller.may_use):
        raise unknown_model(model, engine)
    return _entry(model, engine, http)


def _entry(name: str, engine: Engine, http: HttpRequest) -> dict[str, Any]:
    if speaks_anthropic(http.scope):
        return model_info(name, _STARTED, engine.info.context_length)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tokenline",
        "parent": None if name in engine.settings.model_names else engine.model_name,
        "max_model_len": engine.info.context_length,
    }
