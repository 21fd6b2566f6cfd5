"""`GET /v1/models`: the names of the served models, then the adapters that the caller may use.

Anthropic's API has the same routes, so its clients get the listing in their own shape. That API
only generates text, so they are not shown the embedding and rerank models.
"""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi import Request as HttpRequest

from tokenline.api.anthropic.errors import speaks_anthropic
from tokenline.api.anthropic.models import Paging, model_info, page
from tokenline.api.dialect import unknown_model
from tokenline.api.exchange import CurrentExchange
from tokenline.api.guards.image_data import max_body_bytes
from tokenline.catalog import ModelTask
from tokenline.engine import Engine
from tokenline.images.files import MEDIA_TYPES
from tokenline.settings import Settings

_STARTED = int(time.time())
router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models")
async def list_models(
    http: HttpRequest, exchange: CurrentExchange, paging: Annotated[Paging, Query()]
) -> dict[str, Any]:
    """The names that `model` may take."""
    engine = exchange.engine
    entries = await engine.adapter_entries(exchange.caller)
    tasks = {name: model.task for model in engine.catalog.models.values() for name in model.names}
    for entry in entries:
        if entry.takes_requests:
            tasks.setdefault(entry.name, engine.adapter_hosts.tasks_of(entry.digest)[0])
    if speaks_anthropic(http.scope):
        names = [name for name, task in tasks.items() if task == "generate"]
        return page([_entry(name, "generate", engine, http) for name in names], paging)
    models = [_entry(name, task, engine, http) for name, task in tasks.items()]
    return {"object": "list", "data": models}


@router.get("/v1/models/{model:path}")
async def retrieve_model(
    model: str, http: HttpRequest, exchange: CurrentExchange
) -> dict[str, Any]:
    """One entry of the list, or that of an adapter's version, as in `name@2`."""
    engine = exchange.engine
    if served := engine.catalog.named(model):
        return _entry(model, served.task, engine, http)
    if not await engine.adapters.has(model, exchange.caller.may_use):
        raise unknown_model(model, engine)
    digests = {entry.name: entry.digest for entry in await engine.adapter_entries(exchange.caller)}
    digest = digests.get(model) or digests.get(model.rpartition("@")[0])
    return _entry(model, engine.adapter_hosts.tasks_of(digest)[0], engine, http)


def _entry(name: str, task: ModelTask, engine: Engine, http: HttpRequest) -> dict[str, Any]:
    if speaks_anthropic(http.scope):
        return model_info(name, _STARTED, engine.context_length(task))
    served = engine.catalog.models[task]
    reads_images = task == "generate" and engine.reads_images
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tokenline",
        "task": task,
        "parent": None if name in served.names else served.name,
        "max_model_len": engine.context_length(task),
        "images": _image_limits(engine.settings) if reads_images else None,
    }


def _image_limits(settings: Settings) -> dict[str, Any]:
    return {
        "max_count": settings.max_images,
        "max_bytes": settings.max_image_bytes,
        "max_pixels": settings.max_image_pixels,
        "max_body_bytes": max_body_bytes(settings, reads_images=True),
        "media_types": list(MEDIA_TYPES.values()),
    }
