"""Listing, adding and removing adapters. The guards have checked the admin key by now."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from tokenline.api.body import Body
from tokenline.api.exchange import ParsedRoute
from tokenline.api.replies import CurrentEngine
from tokenline.errors import BadRequestError, shown

router = APIRouter(prefix="/v1/adapters", tags=["adapters"], route_class=ParsedRoute)


class AdapterBody(Body):
    model_config = ConfigDict(str_strip_whitespace=True)

    source: str = Field(
        min_length=1, max_length=4096, description="A folder on the server, or a hub id."
    )


class AdapterEntry(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    name: str
    digest: str | None = Field(description="Of its content; null until it is first loaded.")
    rank: int | None = Field(description="The highest of its modules; null until it is loaded.")
    loaded: bool = Field(description="It is in memory now.")


class AdapterList(BaseModel):
    data: list[AdapterEntry]


@router.get("")
async def list_adapters(engine: CurrentEngine) -> AdapterList:
    """Every adapter that a request may name."""
    entries = await engine.adapters.entries()
    return AdapterList(data=[AdapterEntry.model_validate(entry) for entry in entries])


# A name with a slash must reach the registry, which says what is wrong with it.
@router.put("/{name:path}")
async def put_adapter(name: str, body: AdapterBody, engine: CurrentEngine) -> AdapterEntry:
    """Load an adapter under a name. If that fails, the name keeps what it had."""
    if name == engine.model_name:
        raise BadRequestError(f"{shown(name)} is the name of the base model", param="name")
    return AdapterEntry.model_validate(await engine.adapters.put(name, body.source))


@router.delete("/{name:path}", status_code=204)
async def delete_adapter(name: str, engine: CurrentEngine) -> None:
    """Remove a name. Requests that are running finish on the weights that they began with."""
    await engine.adapters.remove(name)
