"""One name's versions and traffic, and the changes that lead to them. No I/O happens here."""

import hashlib
import math
import random
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from tokenline.errors import BadRequestError, NotFoundError, PreconditionError, shown

Traffic = dict[int, float]  # percent by version; a version with none is left out


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


@dataclass(frozen=True)
class Version:
    """One push of a name. Its number never comes to mean other content."""

    number: int
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    rank: int
    created: datetime = field(default_factory=_now)


@dataclass(frozen=True)
class Change:
    """One entry of the store's log: a push, a change of traffic or a removal."""

    name: str
    kind: Literal["push", "traffic", "remove"]
    version: Version | None = None
    traffic: Traffic | None = None  # None leaves it as it is
    by: str | None = None
    time: datetime = field(default_factory=_now)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # for a writer to know its own


@dataclass
class Release:
    """The versions and traffic of one name. With no versions, the name does not exist."""

    versions: dict[int, Version] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=dict)
    # The versions that have had all traffic, oldest first. A rollback drops the later ones.
    promoted: list[int] = field(default_factory=list)
    last_number: int = 0  # kept after a removal, so that no number is used twice
    revision: int = 0

    def apply(self, change: Change) -> None:
        self.revision += 1
        if change.kind == "remove":
            self.versions, self.traffic, self.promoted = {}, {}, []
        if change.version:
            self.versions[change.version.number] = change.version
            self.last_number = change.version.number
        if change.traffic:
            self.traffic = dict(sorted(change.traffic.items()))
            if len(self.traffic) == 1:
                [number] = self.traffic
                if number in self.promoted:
                    del self.promoted[self.promoted.index(number) :]
                self.promoted.append(number)

    @property
    def etag(self) -> str:
        return f'"r{self.revision}"'

    @property
    def newest(self) -> Version | None:
        return self.versions.get(self.last_number)

    @property
    def live(self) -> list[Version]:
        """The versions that take traffic."""
        return [self.versions[number] for number in self.traffic]

    @property
    def main(self) -> Version | None:
        """The version with the most traffic."""
        return max(self.live, key=lambda version: self.traffic[version.number], default=None)

    @property
    def rollback_number(self) -> int | None:
        """The version that a rollback goes to.

        A rollback moves away from the canary, or else from the newest version in use. It goes to
        the latest other version that had all traffic, or else to another that has some.
        """
        canaries = self.traffic.keys() - self.promoted
        suspect = max(canaries or self.traffic, default=None)
        candidates = [*reversed(self.promoted), *self.traffic]
        return next((number for number in candidates if number != suspect), None)

    def choose(self, name: str, user: str | None) -> Version:
        """Pick a version by its share of the traffic.

        Each user hashes to a fixed percentile, so a canary keeps its users as its share grows.
        """
        if len(self.traffic) > 1 and user:
            hashed = hashlib.sha256(ascii((name, user)).encode()).digest()
            percentile = 100 * int.from_bytes(hashed[:8]) / 2**64
        else:
            percentile = 100 * random.random()
        for number, percent in self.traffic.items():
            if (percentile := percentile - percent) < 0:
                return self.versions[number]
        return self.live[-1]  # the shares may add up to slightly under 100

    def check_traffic(self, name: str, traffic: Mapping[int, float]) -> Traffic:
        """Check the shares that a client asked for, and return those above zero."""
        for number in traffic:
            if number not in self.versions:
                message = f"adapter {shown(name)} has no version {number}"
                raise BadRequestError(message, param=str(number))
        if not math.isclose(total := sum(traffic.values()), 100, abs_tol=1e-6):
            raise BadRequestError(f"the shares must add up to 100, not {total:.10g}")
        return {number: percent for number, percent in traffic.items() if percent}


@dataclass(frozen=True)
class ChangeContext:
    """Who asks for a change, and their `If-Match` and `If-None-Match` preconditions."""

    by: str | None = None
    if_match: str | None = None
    if_none_match: str | None = None

    def check(self, name: str, release: Release) -> None:
        if self.if_match is not None and not _matches(self.if_match, release):
            state = f"its ETag is now {release.etag}" if release.versions else "it has no versions"
            raise PreconditionError(f"If-Match does not match adapter {shown(name)}: {state}")
        if self.if_none_match is not None and _matches(self.if_none_match, release):
            raise PreconditionError(f"If-None-Match matches adapter {shown(name)}, which exists")


def _matches(header: str, release: Release) -> bool:
    """Return whether a header names the ETag, or the main version by number or digest."""
    # A proxy that compresses replies marks their ETags as weak, and a shell may drop the quotes.
    offered = {tag.strip().removeprefix("W/").strip('"').lower() for tag in header.split(",")}
    current = {"*", release.etag.strip('"')}
    if main := release.main:
        current |= {str(main.number), main.digest}
    return bool(release.versions and offered & current)


def no_such_adapter(name: str) -> NotFoundError:
    return NotFoundError(f"there is no adapter named {shown(name)}", param="adapter")
