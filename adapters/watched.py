"""Serves the subfolders of the adapter directory, and notices when their files change.

Each request compares its folder's stamp with the one that was loaded. New files are read only once
they have settled, that is, gone unchanged for a moment: a downloader may give a file its full size
first, and half written it would parse as weights and zeros. A name moves to new content only once
that has loaded.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from tokenline.errors import AdapterError, shown

from . import sources
from .cache import CachedAdapter
from .folder import AdapterContents, Stamp, read_folder, stamp_folder
from .loader import Loader, naming_adapter
from .releases import no_such_adapter

SETTLE_SECONDS = 2.0
MAX_WAIT_SECONDS = 10.0  # for files that are being written, when there are no old weights
logger = logging.getLogger("tokenline")


class _SettleTimer:
    """Times how long one folder has gone unchanged."""

    def __init__(self) -> None:
        self._stamp: Stamp | None = None
        self._first_seen_at = 0.0

    def has_settled(self, stamp: Stamp) -> bool:
        if stamp != self._stamp:
            self._stamp, self._first_seen_at = stamp, time.monotonic()
        written_at = max((file.mtime_ns for file in stamp.values()), default=0) / 1e9
        # A file server's clock may be ahead of ours, so the time since we saw the stamp counts too.
        age_seconds = max(time.time() - written_at, time.monotonic() - self._first_seen_at)
        return age_seconds >= SETTLE_SECONDS


@dataclass
class Subfolder:
    """What is known of one watched folder."""

    path: Path
    digest: str | None = None  # of the last content that loaded
    rank: int | None = None
    stamp: Stamp | None = None  # of the last content that was loaded or refused
    refusal: str | None = None  # why its newest files are not served
    has_changed: bool = False  # at the last look it had new files, and they had settled
    timer: _SettleTimer = field(default_factory=_SettleTimer)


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
        """Look at a subfolder on the disk, and note whether it has changed."""
        if self._directory and (
            found := await asyncio.to_thread(_find_and_stamp, self._directory, name)
        ):
            path, stamp = found
            folder = self.seen.setdefault(name, Subfolder(path))
            folder.has_changed = stamp != folder.stamp and folder.timer.has_settled(stamp)
            return folder
        if gone := self.seen.pop(name, None):
            self._loader.retire(gone.digest)
        return None

    async def pin(self, name: str, folder: Subfolder) -> CachedAdapter:
        """Pin the newest good weights of `folder`, which `find` has just returned."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            if not folder.has_changed and (cached := self._cache.pin(folder.digest)):
                return cached
            with naming_adapter(name):
                try:
                    return await self._loader.under_cache_lock(self._refresh(name, folder))
                except _BeingWrittenError:
                    if time.monotonic() > deadline:
                        raise AdapterError("its files are being written; try again") from None
            await asyncio.sleep(SETTLE_SECONDS / 8)  # outside the lock, so others may load
            if (found := await self.find(name)) is None:
                raise no_such_adapter(name)
            folder = found

    def read_again(self, folder: Subfolder) -> AdapterContents:
        """Read the files that were loaded once more, for a blend. This blocks."""
        contents = read_folder(folder.path, self._cache.budget_bytes)
        if contents.adapter.digest != folder.digest:
            raise AdapterError("its files have changed since they were loaded; try again")
        return contents

    async def _refresh(self, name: str, folder: Subfolder) -> CachedAdapter:
        """Load the folder's new files, or else pin its old weights. The caller holds the lock."""
        stamp = await asyncio.to_thread(stamp_folder, folder.path)
        if stamp == folder.stamp:
            if cached := self._cache.pin(folder.digest):
                return cached
            if folder.refusal:
                raise AdapterError(folder.refusal)
        elif not folder.timer.has_settled(stamp):
            if cached := self._cache.pin(folder.digest):
                return cached
            raise _BeingWrittenError
        try:
            return await self._load(name, folder, stamp)
        except AdapterError as error:
            is_transient = isinstance(error.__cause__, OSError)
            folder.stamp = None if is_transient else stamp  # with none, the files are tried again
            folder.refusal = error.message
            if cached := self._cache.pin(folder.digest):
                logger.warning("Adapter %s keeps its old weights: %s", shown(name), error)
                return cached
            raise

    async def _load(self, name: str, folder: Subfolder, stamp: Stamp) -> CachedAdapter:
        """Load the files that had settled with `stamp`, in place of the old ones."""
        contents = await asyncio.to_thread(read_folder, folder.path, self._cache.budget_bytes)
        old_digest = folder.digest
        if contents.stamp != stamp:
            raise AdapterError("its files changed while they were being read")
        cached = await self._loader.load(contents, replacing=old_digest)
        folder.digest, folder.rank = cached.digest, contents.adapter.rank
        folder.stamp, folder.refusal = stamp, None
        if old_digest != cached.digest:
            logger.info("Adapter %s has new files: digest=%s", shown(name), cached.digest)
            self._loader.retire(old_digest)
        return cached


def _find_and_stamp(directory: Path, name: str) -> tuple[Path, Stamp] | None:
    folder = sources.find_subfolder(directory, name)
    with naming_adapter(name):
        return (folder, stamp_folder(folder)) if folder else None
