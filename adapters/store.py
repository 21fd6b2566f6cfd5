"""The adapter store: a folder or a bucket that replicas share. docs/releases.md has its layout.

An entry of the log is only ever created, on the condition that its number is free. Of two replicas
that race, one wins, and the other reads that entry and tries the next number. Content is written
before the entry that names it, and each write is atomic, so a crash leaves nothing half done.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from obstore.exceptions import AlreadyExistsError
from obstore.store import LocalStore
from pydantic import TypeAdapter, ValidationError

from tokenline.errors import StartupError, UnavailableError, first_line, shown

from .disk import write_synced
from .object_stores import FAILURES, SCHEMES, download, open_url, scheme_of
from .releases import Change, Release

LAYOUT = 1
REQUEST_SECONDS = 4.0  # for one small object

T = TypeVar("T")


class StoreError(UnavailableError):
    """The store failed. `detail` may hold addresses and paths, so it is only for the log."""

    code = "store_unavailable"

    def __init__(self, detail: str = "") -> None:
        super().__init__("the adapter store cannot be used now; the server's log has the cause")
        self.detail = detail


@dataclass
class Snapshot:
    """The state of every name after the first `num_changes` entries of the log."""

    num_changes: int = 0
    releases: dict[str, Release] = field(default_factory=dict)


@dataclass
class _LayoutFile:
    layout: int


_LAYOUT_FILE, _CHANGE, _SNAPSHOT = (
    TypeAdapter(_LayoutFile),
    TypeAdapter(Change),
    TypeAdapter(Snapshot),
)


class AdapterStore:
    """Reads and writes the store's objects. Whatever goes wrong is raised as `StoreError`."""

    def __init__(self, place: str) -> None:
        scheme = scheme_of(place)
        if scheme not in (None, "file", *SCHEMES):
            message = f"{shown(scheme)} is not a folder or one of {', '.join(SCHEMES)}"
            raise StartupError(f"TOKENLINE_ADAPTER_STORE: {message}")
        self._place = place
        self._folder: Path | None = None
        self._has_checked_conditional_writes = False

    async def open(self) -> Snapshot:
        """Make the store if it is new, and return where to begin reading its log."""
        with _as_store_error():
            if scheme_of(self._place) in SCHEMES:
                self._objects = open_url(self._place)
            else:
                self._folder = Path(self._place.removeprefix("file://")).expanduser().absolute()
                self._objects = LocalStore(self._folder, mkdir=True)
        if (layout_file := await self._read("layout.json", _LAYOUT_FILE)) is None:
            await self._create_layout_file()
        elif layout_file.layout != LAYOUT:
            raise StoreError(f"it has layout {layout_file.layout}, and this release reads {LAYOUT}")
        return await self._read("snapshot.json", _SNAPSHOT, seconds=60) or Snapshot()

    async def read_change(self, number: int) -> Change | None:
        return await self._read(_change_key(number), _CHANGE)

    async def append(self, number: int, change: Change) -> bool:
        """Write the log's entry `number`. Return False if another change has taken that number."""
        if not self._has_checked_conditional_writes:
            # The file has existed since `open`, so creating it again must fail.
            if await self._create_layout_file():
                raise StoreError("it ignores conditional writes, or has been emptied")
            self._has_checked_conditional_writes = True
        # In a store that was emptied or unmounted, no replica would ever find the new entry.
        if number > 1 and await self.read_change(number - 1) is None:
            raise StoreError(f"{_change_key(number - 1)} is gone")
        if await self._create(_change_key(number), _CHANGE.dump_json(change)):
            return True
        # If the answer to a write is lost, the library's retry collides with that very write.
        if (found := await self.read_change(number)) is None:
            raise StoreError(f"{_change_key(number)} can be neither written nor read")
        return found.id == change.id

    async def write_snapshot(self, snapshot: Snapshot) -> None:
        """Replace the snapshot. An older one may replace a newer, as the log has the rest."""
        with _as_store_error():
            await self._put("snapshot.json", _SNAPSHOT.dump_json(snapshot), overwrite=True)

    async def write_content(self, digest: str, tar: IO[bytes]) -> None:
        with _as_store_error():
            await self._put(_content_key(digest), tar, overwrite=True)

    async def read_content(self, digest: str, tar: IO[bytes]) -> None:
        with _as_store_error():
            await download(self._objects, _content_key(digest), tar, max_bytes=None)

    async def _create_layout_file(self) -> bool:
        return await self._create("layout.json", _LAYOUT_FILE.dump_json(_LayoutFile(LAYOUT)))

    async def _create(self, key: str, data: bytes) -> bool:
        with _as_store_error():
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    await self._put(key, data + b"\n", overwrite=False)
            except (AlreadyExistsError, FileExistsError):
                return False
        return True

    async def _put(self, key: str, content: bytes | IO[bytes], *, overwrite: bool) -> None:
        if self._folder:
            await asyncio.to_thread(write_synced, self._folder / key, content, overwrite=overwrite)
        elif overwrite:
            await self._objects.put_async(key, content, max_concurrency=4)
        else:
            await self._objects.put_async(key, content, mode="create")

    async def _read(
        self, key: str, shape: TypeAdapter[T], seconds: float = REQUEST_SECONDS
    ) -> T | None:
        with _as_store_error():
            try:
                async with asyncio.timeout(seconds):
                    data = await (await self._objects.get_async(key)).bytes_async()
                return shape.validate_json(bytes(data))
            except FileNotFoundError:
                return None
            except ValidationError:
                raise StoreError(f"{key} is damaged") from None


@contextmanager
def logging_store_errors() -> Iterator[None]:
    """Log the detail of a `StoreError`, which the client does not get, and raise it again."""
    try:
        yield
    except StoreError as error:
        if error.detail:
            logging.getLogger("tokenline").warning("The adapter store failed: %s", error.detail)
        raise


def _change_key(number: int) -> str:
    return f"changes/{number:012}.json"


def _content_key(digest: str) -> str:
    return f"content/{digest}.tar"


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise StoreError(first_line(error)) from error
