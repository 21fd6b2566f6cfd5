"""Where each version's files are kept, to be read again when it is not in memory.

With a store, they are there. Without one, a folder on the server is read where it is, and
whatever else was sent stays in a temporary folder until the service stops.
"""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from tokenline.errors import AdapterError

from .archive import read_tar, temporary_file, write_tar
from .folder import Contents, parse_files, read_folder
from .sources import Incoming
from .store import Store


class Shelf:
    """Keeps and fetches the files of versions, by name and digest."""

    def __init__(self, store: Store | None, max_bytes: int) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._places: dict[str, dict[str, Path]] = {}  # a folder or a tar, if there is no store
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def pack(self, incoming: Incoming, tar: IO[bytes]) -> Contents:
        """Read a push, and write to `tar` the very bytes that were read. This blocks."""
        files = incoming.read()
        contents = parse_files(files)
        if self._store or not incoming.folder:
            write_tar(files, tar)
        return contents

    async def keep(self, name: str, digest: str, incoming: Incoming, tar: IO[bytes]) -> None:
        if self._store:
            await self._store.write_content(digest, tar)
            return
        known = self._places.get(name, {}).get(digest)
        if not (known and self._is_own(known)):
            place = incoming.folder or await asyncio.to_thread(_copy, tar, self._scratch_folder())
            self._places.setdefault(name, {})[digest] = place

    @asynccontextmanager
    async def fetch(self, name: str, digest: str) -> AsyncIterator[Callable[[], Contents]]:
        """Bring the files to this machine, and give a blocking function that reads them."""
        if self._store is None:
            place = self._places.get(name, {}).get(digest)
            yield lambda: self._read_place(place, digest)
            return
        with temporary_file() as tar:
            await self._store.read_content(digest, tar)
            yield lambda: self._read_tar(tar, digest)

    def forget(self, name: str) -> None:
        if own := [place for place in self._places.pop(name, {}).values() if self._is_own(place)]:
            asyncio.get_running_loop().run_in_executor(None, _delete, own)

    async def close(self) -> None:
        if self._scratch:
            await asyncio.to_thread(self._scratch.cleanup)

    def _read_place(self, place: Path | None, digest: str) -> Contents:
        if place and not self._is_own(place):
            contents = read_folder(place, self._max_bytes)
            if contents.adapter.digest != digest:
                advice = "PUT it again to serve the new ones"
                raise AdapterError(f"its files have changed since they were loaded; {advice}")
            return contents
        if place is None or not place.exists():
            raise AdapterError("its files have been removed; PUT it again")
        with place.open("rb") as tar:
            return self._read_tar(tar, digest)

    def _read_tar(self, tar: IO[bytes], digest: str) -> Contents:
        contents = parse_files(read_tar(tar, self._max_bytes))
        if contents.adapter.digest != digest:
            raise AdapterError("its stored files do not match its digest; push them again")
        return contents

    def _scratch_folder(self) -> str:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(
            prefix="tokenline-uploads-", ignore_cleanup_errors=True
        )
        return self._scratch.name

    def _is_own(self, place: Path) -> bool:
        return self._scratch is not None and place.parent == Path(self._scratch.name)


def _copy(tar: IO[bytes], folder: str) -> Path:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".tar", delete=False) as copy:
        shutil.copyfileobj(tar, copy, 4 << 20)
    return Path(copy.name)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
