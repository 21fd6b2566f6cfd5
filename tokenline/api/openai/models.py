"""`GET /v1/models`: the base model, then its adapters."""

import time

from fastapi import APIRouter

from tokenline.api.openai.envelope import Json, unknown_model
from tokenline.api.replies import CurrentEngine
from tokenline.engine import Engine

_STARTED = int(time.time())
router = APIRouter()


@router.get("/v1/models")
async def list_models(engine: CurrentEngine) -> Json:
    """The names that `model` may take."""
    return {"object": "list", "data": await _models(engine)}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, engine: CurrentEngine) -> Json:
    """One entry of the list."""
    for entry in await _models(engine):
        if entry["id"] == model:
            return entry
    raise unknown_model(model, engine)


async def _models(engine: Engine) -> list[Json]:
    base = engine.model_name
    names = [entry.name for entry in await engine.adapters.entries() if entry.name != base]
    return [
        {
            "id": name,
            "object": "model",
            "created": _STARTED,
            "owned_by": "tokenline",
            "parent": None if name == base else base,
            "max_model_len": engine.info.context_length,
        }
        for name in (base, *names)
    ]
