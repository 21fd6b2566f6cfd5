"""The subfolders of the adapter directory.

Each request compares its folder's stamp with the one that was loaded, and new files are read once
they have been still for a moment. A name moves to new content only once that has loaded.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from tokenline.errors import AdapterError, shown

from . import sources, stillness
from .cache import Held
from .folder import Contents, Stamp, read_folder, stamp_folder
from .loader import Loader, blamed_on
from .releases import no_such_adapter

MAX_WAIT_SECONDS = 10.0  # for files that are being written, when there are no old weights
logger = logging.getLogger("tokenline")


@dataclass
class Subfolder:
    """What is known of one watched folder."""

    path: Path
    digest: str | None = None  # of the last content that loaded
    rank: int | None = None
    stamp: Stamp | None = None  # of the last content that was judged
    refusal: str | None = None  # why its newest files are not served
    has_changed: bool = False  # at the last look it had new files, no longer being written
    clock: stillness.Clock = field(default_factory=stillness.Clock)


class _BeingWrittenError(Exception):
    """A watched folder changed a moment ago, and none of its old weights are in memory."""


class WatchedDirectory:
    """Serves each subfolder's newest good files under the subfolder's name."""

    def __init__(self, directory: Path | None, loader: Loader) -> None:
        self.seen: dict[str, Subfolder] = {}
        self._directory = directory
        self._loader = loader
        self._cache = loader.cache

    async def names(self) -> list[str]:
        if self._directory is None:
            return []
        names = await asyncio.to_thread(sources.list_subfolders, self._directory)
        for name in self.seen.keys() - names:
            await self.find(name)  # forgets one that is gone
        return names

    async def find(self, name: str) -> Subfolder | None:
        if self._directory and (found := await asyncio.to_thread(_look, self._directory, name)):
            path, stamp = found
            folder = self.seen.setdefault(name, Subfolder(path))
            folder.has_changed = stamp != folder.stamp and folder.clock.is_still(stamp)
            return folder
        if gone := self.seen.pop(name, None):
            self._loader.retire(gone.digest)
        return None

    async def pin(self, name: str, folder: Subfolder) -> Held:
        """`folder` is what `find` has just returned."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            if not folder.has_changed and (held := self._cache.pin(folder.digest)):
                return held
            with blamed_on(name):
                try:
                    return await self._loader.in_turn(self._refresh(name, folder))
                except _BeingWrittenError:
                    if time.monotonic() > deadline:
                        raise AdapterError("its files are being written; try again") from None
            await asyncio.sleep(stillness.STILL_SECONDS / 8)  # out of turn, so others may load
            if (found := await self.find(name)) is None:
                raise no_such_adapter(name)
            folder = found

    def read_again(self, folder: Subfolder) -> Contents:
        """This blocks."""
        contents = read_folder(folder.path, self._cache.budget_bytes)
        if contents.adapter.digest != folder.digest:
            raise AdapterError("its files have changed since they were loaded; try again")
        return contents

    async def _refresh(self, name: str, folder: Subfolder) -> Held:
        stamp = await asyncio.to_thread(stamp_folder, folder.path)
        if stamp == folder.stamp:
            if held := self._cache.pin(folder.digest):
                return held
            if folder.refusal:
                raise AdapterError(folder.refusal)
        elif not folder.clock.is_still(stamp):
            if held := self._cache.pin(folder.digest):
                return held
            raise _BeingWrittenError
        try:
            return await self._load(name, folder, stamp)
        except AdapterError as error:
            may_pass = isinstance(error.__cause__, OSError)  # so the files are tried again
            folder.stamp, folder.refusal = None if may_pass else stamp, error.message
            if held := self._cache.pin(folder.digest):
                logger.warning("Adapter %s keeps its old weights: %s", shown(name), error)
                return held
            raise

    async def _load(self, name: str, folder: Subfolder, stamp: Stamp) -> Held:
        """`stamp` is of the files that were found still."""
        contents = await asyncio.to_thread(read_folder, folder.path, self._cache.budget_bytes)
        old_digest = folder.digest
        if contents.stamp != stamp:
            raise AdapterError("its files changed while they were being read")
        held = await self._loader.load(contents, replacing=old_digest)
        folder.digest, folder.rank = held.digest, contents.adapter.rank
        folder.stamp, folder.refusal = stamp, None
        if old_digest != held.digest:
            logger.info("Adapter %s has new files: digest=%s", shown(name), held.digest)
            self._loader.retire(old_digest)
        return held


def _look(directory: Path, name: str) -> tuple[Path, Stamp] | None:
    folder = sources.find_subfolder(directory, name)
    with blamed_on(name):
        return (folder, stamp_folder(folder)) if folder else None
