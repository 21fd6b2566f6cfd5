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
from .folder import AdapterContents, parse_files, read_folder
from .sources import IncomingFiles
from .store import AdapterStore


class VersionFiles:
    """Keeps and fetches the files of versions, by name and digest."""

    def __init__(self, store: AdapterStore | None, max_bytes: int) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._paths: dict[str, dict[str, Path]] = {}  # a folder or a tar, if there is no store
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def pack(self, incoming: IncomingFiles, tar: IO[bytes]) -> AdapterContents:
        """Read a push, and write to `tar` the very bytes that were read. This blocks."""
        files = incoming.read()
        contents = parse_files(files)
        if self._store or not incoming.folder:
            write_tar(files, tar)
        return contents

    async def keep(self, name: str, digest: str, incoming: IncomingFiles, tar: IO[bytes]) -> None:
        """Keep a version's files for later loads. `tar` is the one that `pack` wrote."""
        if self._store:
            await self._store.write_content(digest, tar)
            return
        known = self._paths.get(name, {}).get(digest)
        if not (known and self._is_temporary(known)):
            path = incoming.folder or await asyncio.to_thread(_copy, tar, self._scratch_folder())
            self._paths.setdefault(name, {})[digest] = path

    @asynccontextmanager
    async def fetch(self, name: str, digest: str) -> AsyncIterator[Callable[[], AdapterContents]]:
        """Bring the files to this machine, and give a blocking function that reads them."""
        if self._store is None:
            path = self._paths.get(name, {}).get(digest)
            yield lambda: self._read_path(path, digest)
            return
        with temporary_file() as tar:
            await self._store.read_content(digest, tar)
            yield lambda: self._read_tar(tar, digest)

    def forget(self, name: str) -> None:
        """Drop a removed name, and delete its temporary tars."""
        if temporary := [
            path for path in self._paths.pop(name, {}).values() if self._is_temporary(path)
        ]:
            asyncio.get_running_loop().run_in_executor(None, _delete, temporary)

    async def close(self) -> None:
        if self._scratch:
            await asyncio.to_thread(self._scratch.cleanup)

    def _read_path(self, path: Path | None, digest: str) -> AdapterContents:
        if path and not self._is_temporary(path):
            contents = read_folder(path, self._max_bytes)
            if contents.adapter.digest != digest:
                advice = "PUT it again to serve the new ones"
                raise AdapterError(f"its files have changed since they were loaded; {advice}")
            return contents
        if path is None or not path.exists():
            raise AdapterError("its files have been removed; PUT it again")
        with path.open("rb") as tar:
            return self._read_tar(tar, digest)

    def _read_tar(self, tar: IO[bytes], digest: str) -> AdapterContents:
        contents = parse_files(read_tar(tar, self._max_bytes))
        if contents.adapter.digest != digest:
            raise AdapterError("its stored files do not match its digest; push them again")
        return contents

    def _scratch_folder(self) -> str:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(
            prefix="tokenline-uploads-", ignore_cleanup_errors=True
        )
        return self._scratch.name

    def _is_temporary(self, path: Path) -> bool:
        return self._scratch is not None and path.parent == Path(self._scratch.name)


def _copy(tar: IO[bytes], folder: str) -> Path:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".tar", delete=False) as copy:
        shutil.copyfileobj(tar, copy, 4 << 20)
    return Path(copy.name)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
