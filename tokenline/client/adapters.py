"""The requests that change adapters, as the arguments of httpx's `request`, and their replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import quote

from tokenline.client.upload import FolderTar
from tokenline.errors import BadRequestError, shown

Request = dict[str, Any]


@dataclass(frozen=True)
class AdapterEntry:
    """A name with the version that has the most traffic, or with the one that was just pushed."""

    name: str
    digest: str | None  # this and the rank are unknown until a watched folder has been read
    rank: int | None
    loaded: bool
    version: int | None = None
    traffic: dict[int, float] = field(default_factory=dict)  # percent by version
    etag: str | None = None
    persistent: bool = False
    refusal: str | None = None  # why a watched folder's newest files are not served


@dataclass(frozen=True)
class AdapterList:
    data: list[AdapterEntry]


@dataclass(frozen=True)
class AdapterVersion:
    """One push of a name, with its share of the traffic in percent."""

    version: int
    digest: str
    rank: int
    created: datetime
    traffic: float
    loaded: bool


@dataclass(frozen=True)
class AdapterVersions:
    """A name's versions, oldest first. `etag` goes in the `if_match` of the next change."""

    data: list[AdapterVersion]
    rollback_version: int | None
    etag: str
    persistent: bool


def add(name: str, source: str, activate: bool, if_match: str | None) -> Request:
    return _push(name, activate, if_match) | {"json": {"source": source}}


def upload(name: str, tar: FolderTar, activate: bool, if_match: str | None) -> Request:
    """All but the content, which the two clients read in their own ways."""
    request = _push(name, activate, if_match)
    request["headers"]["Content-Type"] = "application/x-tar"
    request["headers"]["Content-Length"] = str(tar.size_bytes)
    return request


def versions(name: str) -> Request:
    return {"method": "GET", "url": f"{_url(name)}/versions"}


def traffic(name: str, shares: Mapping[int, float], if_match: str | None) -> Request:
    body = {str(version): percent for version, percent in shares.items()}
    return _change("PUT", f"{_url(name)}/traffic", if_match) | {"json": body}


def rollback(name: str, found: AdapterVersions, version: int | None) -> Request:
    """It holds only if nothing has changed since `found`, so two people do not go back twice."""
    if (target := found.rollback_version if version is None else version) is None:
        raise BadRequestError(f"adapter {shown(name)} has no earlier version that had its traffic")
    return traffic(name, {target: 100}, found.etag)


def remove(name: str) -> Request:
    return _change("DELETE", _url(name), None)


def _push(name: str, activate: bool, if_match: str | None) -> Request:
    return _change("PUT", _url(name), if_match) | {
        "params": {} if activate else {"activate": False}
    }


def _change(method: str, url: str, if_match: str | None) -> Request:
    if if_match is not None and not (if_match.isascii() and if_match.isprintable()):
        raise BadRequestError(f"{shown(if_match)} is not an ETag, a version or a digest")
    headers = {} if if_match is None else {"If-Match": if_match.strip()}
    return {"method": method, "url": url, "headers": headers}


def _url(name: str) -> str:
    if "/" in name or name in ("", ".", ".."):  # it would lead to another route
        raise BadRequestError(f"{shown(name)} is not an adapter's name", param="name")
    return f"v1/adapters/{quote(name, safe='', errors='replace')}"
