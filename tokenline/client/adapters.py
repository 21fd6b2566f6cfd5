"""The requests of the adapter routes and the types of their replies. No I/O happens here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import quote

from tokenline.client.upload import FolderTar
from tokenline.errors import BadRequestError, shown

RequestArguments = dict[str, Any]  # for httpx's `request`


@dataclass(frozen=True)
class AdapterEntry:
    """An adapter's name and its main version. After a push, it describes the new version."""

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
    """The reply of `GET /v1/adapters`."""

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


def add(name: str, source: str, activate: bool, if_match: str | None) -> RequestArguments:
    return _push(name, activate, if_match) | {"json": {"source": source}}


def upload(name: str, tar: FolderTar, activate: bool, if_match: str | None) -> RequestArguments:
    """Push a tar. The caller adds the content, as a sync or an async iterator."""
    request = _push(name, activate, if_match)
    request["headers"]["Content-Type"] = "application/x-tar"
    request["headers"]["Content-Length"] = str(tar.size_bytes)
    return request


def versions(name: str) -> RequestArguments:
    return {"method": "GET", "url": f"{_url(name)}/versions"}


def traffic(name: str, shares: Mapping[int, float], if_match: str | None) -> RequestArguments:
    body = {str(version): percent for version, percent in shares.items()}
    return _change("PUT", f"{_url(name)}/traffic", if_match) | {"json": body}


def rollback(name: str, history: AdapterVersions, version: int | None) -> RequestArguments:
    """Give all traffic to an earlier version.

    It fails if the name has changed since `history` was read, so two people cannot roll back twice.
    """
    if (target := history.rollback_version if version is None else version) is None:
        raise BadRequestError(f"adapter {shown(name)} has no earlier version that had its traffic")
    return traffic(name, {target: 100}, history.etag)


def remove(name: str) -> RequestArguments:
    return _change("DELETE", _url(name), None)


def _push(name: str, activate: bool, if_match: str | None) -> RequestArguments:
    return _change("PUT", _url(name), if_match) | {
        "params": {} if activate else {"activate": False}
    }


def _change(method: str, url: str, if_match: str | None) -> RequestArguments:
    if if_match is not None and not (if_match.isascii() and if_match.isprintable()):
        raise BadRequestError(f"{shown(if_match)} is not an ETag, a version or a digest")
    headers = {} if if_match is None else {"If-Match": if_match.strip()}
    return {"method": method, "url": url, "headers": headers}


def _url(name: str) -> str:
    if "/" in name or name in ("", ".", ".."):  # it would lead to another route
        raise BadRequestError(f"{shown(name)} is not an adapter's name", param="name")
    return f"v1/adapters/{quote(name, safe='', errors='replace')}"
