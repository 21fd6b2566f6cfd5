"""The bodies and replies of the adapter routes."""

import re
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from tokenline.api.body import Body, Validation
from tokenline.errors import BadRequestError, shown

Source = Annotated[
    str,
    Field(
        min_length=1,
        max_length=4096,
        description="A folder on the server, a hub id, or an object-store URL.",
    ),
]
Persistent = Annotated[
    bool, Field(description="False if there is no store: it lasts until the service stops.")
]
ETag = Annotated[str | None, Field(description="For If-Match. Each change gives a new one.")]


class AdapterBody(Body):
    """A new version of an adapter, given by where its files are."""

    model_config = ConfigDict(str_strip_whitespace=True)

    source: Source


class TrafficBody(Body):
    """Percent by version, adding up to 100."""

    shares: dict[int, float]

    @classmethod
    def parse(cls, data: Any, validation: Validation | None = None) -> Self:
        for number, percent in data.items():
            if not re.fullmatch(r"[1-9][0-9]{0,17}", number):
                message = f'{shown(number)} is not a version: send shares like {{"1": 90, "2": 10}}'
                raise BadRequestError(message, param=number[:100])
            if type(percent) not in (int, float) or not 0 <= percent <= 100:
                message = f"the share of version {number} must be 0 to 100, not {shown(percent)}"
                raise BadRequestError(message, param=number)
        return cls.model_construct(shares={int(key): float(value) for key, value in data.items()})


class AdapterEntry(BaseModel):
    """An adapter, described by its version with the most traffic, or after a push the new one."""

    model_config = ConfigDict(from_attributes=True)

    name: str
    digest: str | None = Field(description="Of its content; null until a folder is first loaded.")
    rank: int | None = Field(description="The highest of its modules; null like the digest.")
    loaded: bool = Field(description="It is in memory now.")
    version: int | None = Field(description="Null for a watched folder.")
    traffic: dict[int, float] = Field(description="Percent by version.")
    etag: ETag
    persistent: Persistent
    refusal: str | None = Field(description="Why a watched folder's newest files are not served.")


class AdapterList(BaseModel):
    """The adapters that a key may name."""

    data: list[AdapterEntry]


class VersionEntry(BaseModel):
    """One version of an adapter."""

    version: int
    digest: str
    rank: int
    created: datetime
    traffic: float = Field(description="Its share, in percent.")
    loaded: bool


class VersionList(BaseModel):
    """An adapter's versions, and how its traffic is split between them."""

    data: list[VersionEntry]
    rollback_version: int | None = Field(description="Where a rollback would send all traffic.")
    etag: ETag
    persistent: Persistent
