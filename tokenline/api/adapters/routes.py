"""Adapters' versions and traffic. The guards let only the admin key and tenants' keys change any.

A name with a slash must reach the registry, which says what is wrong with it.
"""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi import Request as HttpRequest
from starlette.requests import ClientDisconnect

from tokenline.api.adapters.shapes import (
    AdapterBody,
    AdapterEntry,
    AdapterList,
    TrafficBody,
    VersionEntry,
    VersionList,
)
from tokenline.api.adapters.tenants import check_may_name_source, check_may_upload
from tokenline.api.exchange import CurrentExchange, Exchange, ParsedRoute
from tokenline.api.guards.body import TAR
from tokenline.errors import BadRequestError, shown
from tokenline.layout import import_part

if TYPE_CHECKING:
    from adapters.releases import ChangeContext, Release

STALL_SECONDS = 60.0
router = APIRouter(prefix="/v1/adapters", tags=["adapters"], route_class=ParsedRoute)


def change_context(exchange: Exchange, **conditions: str | None) -> "ChangeContext":
    by = exchange.caller.tenant or exchange.caller.id
    context: ChangeContext = import_part("adapters.releases").ChangeContext(by=by, **conditions)
    return context


async def _checked_change(
    name: str,
    exchange: CurrentExchange,
    if_match: Annotated[str | None, Header(description="The ETag, version or digest.")] = None,
    if_none_match: Annotated[str | None, Header(description="`*` for a new name only.")] = None,
) -> "ChangeContext":
    exchange.caller.check_change(name)
    return change_context(exchange, if_match=if_match, if_none_match=if_none_match)


CheckedChange = Annotated[Any, Depends(_checked_change)]


def check_new_name(exchange: Exchange, name: str) -> None:
    if exchange.engine.catalog.named(name):
        raise BadRequestError(f"{shown(name)} is the name of the base model", param="name")


def _request_body(content: dict[str, Any]) -> dict[str, Any]:
    schemas = {kind: {"schema": schema} for kind, schema in content.items()}
    return {"requestBody": {"required": True, "content": schemas}}


@router.get("")
async def list_adapters(exchange: CurrentExchange) -> AdapterList:
    """Every adapter that this key may name."""
    entries = await exchange.engine.adapter_entries(exchange.caller)
    return AdapterList(data=[AdapterEntry.model_validate(entry) for entry in entries])


@router.get("/{name}/versions")
async def list_versions(name: str, exchange: CurrentExchange, response: Response) -> VersionList:
    """A name's versions, oldest first, with their shares of its traffic."""
    release = await exchange.engine.adapters.release(name, exchange.caller.may_use)
    return _version_list(release, exchange, response)


@router.put(
    "/{name}/traffic",
    openapi_extra=_request_body(
        {
            "application/json": {
                "type": "object",
                "additionalProperties": {"type": "number", "minimum": 0, "maximum": 100},
                "examples": [{"1": 90, "2": 10}],
            }
        }
    ),
)
async def put_traffic(
    name: str, context: CheckedChange, exchange: CurrentExchange, response: Response
) -> VersionList:
    """Split, promote or roll back. Requests with the same `user` stay on one version."""
    body = await exchange.validate(TrafficBody)
    release = await exchange.engine.adapters.set_traffic(name, body.shares, context)
    return _version_list(release, exchange, response)


@router.put(
    "/{name:path}",
    openapi_extra=_request_body(
        {
            "application/json": AdapterBody.model_json_schema(),
            TAR: {"type": "string", "format": "binary"},
        }
    ),
)
async def put_adapter(
    name: str,
    context: CheckedChange,
    exchange: CurrentExchange,
    http: HttpRequest,
    response: Response,
    activate: Annotated[bool, Query(description="Give it all of the name's traffic.")] = True,
) -> AdapterEntry:
    """Add a version, from a tar of a PEFT folder or from a source. A failure changes nothing."""
    check_new_name(exchange, name)
    adapters = exchange.engine.adapters
    if http.headers["content-type"] == TAR:
        declared = http.headers.get("content-length", "")
        adapters.check_upload_size(int(declared) if declared.isdecimal() else 0)
        chunks, check = _until_stalled(http.stream()), partial(check_may_upload, exchange)
        entry = await adapters.upload(name, chunks, context, activate=activate, check_files=check)
    else:
        check_may_name_source(exchange, "source")
        body = await exchange.validate(AdapterBody)
        entry = await adapters.put(name, body.source, context, activate=activate)
    response.headers["ETag"] = str(entry.etag)
    return AdapterEntry.model_validate(entry)


@router.delete("/{name:path}", status_code=204)
async def delete_adapter(name: str, context: CheckedChange, exchange: CurrentExchange) -> None:
    """Remove a name and its versions. Running requests finish on the weights that they have."""
    await exchange.engine.adapters.remove(name, context)


async def _until_stalled(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"the upload stalled for {STALL_SECONDS:g} s"
            raise BadRequestError(message, code="body_timeout") from None
        except ClientDisconnect:
            raise BadRequestError("the upload was cut short") from None
        if chunk is None:
            return
        yield chunk


def _version_list(release: "Release", exchange: Exchange, response: Response) -> VersionList:
    adapters = exchange.engine.adapters
    response.headers["ETag"] = release.etag
    return VersionList(
        data=[
            VersionEntry(
                version=number,
                digest=version.digest,
                rank=version.rank,
                created=version.created,
                traffic=release.traffic.get(number, 0),
                loaded=adapters.is_loaded(version.digest),
            )
            for number, version in release.versions.items()
        ],
        rollback_version=release.rollback_number,
        etag=release.etag,
        persistent=adapters.is_persistent,
    )
