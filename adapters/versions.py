"""The adapters that were pushed: changing their versions and traffic, and loading them.

A push is loaded before anything is written, so the store holds only what fits the model.
"""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import IO

from tokenline.errors import TokenlineError, shown

from .archive import temporary_file
from .cache import CachedAdapter
from .folder import AdapterContents
from .loader import Loader, naming_adapter
from .release_log import ReleaseLog
from .releases import Change, ChangeContext, Release, Version, no_such_adapter
from .sources import IncomingFiles
from .store import AdapterStore, StoreError, logging_store_errors
from .version_files import VersionFiles

logger = logging.getLogger("tokenline")


class Versions:
    """Pushes, routes, removes and pins versions, by way of the log, their files and the cache."""

    def __init__(self, store: AdapterStore | None, loader: Loader) -> None:
        self.release_log = ReleaseLog(store, self._on_change)
        self._loader = loader
        self._cache = loader.cache
        self._files = VersionFiles(store, loader.cache.budget_bytes)
        self._download_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()  # by digest
        # By name: loaded versions that have lost their traffic to versions not yet loaded.
        self._outgoing: dict[str, set[Version]] = {}

    async def stop(self) -> None:
        await self.release_log.stop()
        await self._files.close()

    async def push(
        self,
        name: str,
        incoming: IncomingFiles,
        context: ChangeContext,
        *,
        activate: bool,
        is_initial: bool = False,
    ) -> Version:
        """Load an adapter, keep its files, and commit it as the name's next version.

        An initial push, one from TOKENLINE_ADAPTERS, changes nothing if any version has its
        content. So a restart does not undo later pushes.
        """
        pushed: Version
        rank: int

        async def load(tar: IO[bytes]) -> CachedAdapter:
            nonlocal rank
            contents = await asyncio.to_thread(self._files.pack, incoming, tar)
            rank, main = contents.adapter.rank, self.release_log.get(name).main
            return await self._loader.load(contents, main.digest if main and activate else None)

        def find_duplicate(release: Release) -> Version | None:
            """Find a version with the same content, so that a retried push adds no second one."""
            candidates = release.versions.values() if is_initial else [release.newest]
            return next(
                (version for version in candidates if version and version.digest == cached.digest),
                None,
            )

        def decide(release: Release) -> Change | None:
            nonlocal pushed
            context.check(name, release)
            duplicate = find_duplicate(release)
            pushed = duplicate or Version(release.last_number + 1, cached.digest, rank)
            traffic = {pushed.number: 100.0} if activate else None
            if duplicate is None:
                return Change(name, "push", pushed, traffic, context.by)
            if is_initial or traffic in (None, release.traffic):
                return None
            return Change(name, "traffic", traffic=traffic, by=context.by)

        self.release_log.check_store_is_up()
        with temporary_file() as tar, logging_store_errors():
            cached = await self._loader.under_cache_lock(load(tar))
            try:
                if not (is_initial and find_duplicate(self.release_log.get(name))):
                    await self._files.keep(name, cached.digest, incoming, tar)
                await self.release_log.commit(name, decide)
            except BaseException:
                self._loader.retire(cached.digest)
                raise
            finally:
                self._loader.unpin(cached)
        return pushed

    async def set_traffic(
        self, name: str, traffic: Mapping[int, float], context: ChangeContext
    ) -> None:
        """Load every version that gets a share, and only then commit the shares."""

        def decide(release: Release) -> Change | None:
            if not release.versions:
                raise no_such_adapter(name)
            context.check(name, release)
            shares = release.check_traffic(name, traffic)
            if shares == release.traffic:
                return None
            return Change(name, "traffic", traffic=shares, by=context.by)

        release = self.release_log.get(name)
        decide(release)  # refuses a bad change before anything is loaded
        for version in [release.versions[number] for number in traffic if traffic[number]]:
            self._loader.unpin(await self.pin(name, version))
        with logging_store_errors():
            await self.release_log.commit(name, decide)

    async def remove(self, name: str, context: ChangeContext) -> None:
        def decide(release: Release) -> Change:
            if not release.versions:
                raise no_such_adapter(name)
            context.check(name, release)
            return Change(name, "remove", by=context.by)

        versions = list(self.release_log.get(name).versions.values())
        with logging_store_errors():
            await self.release_log.commit(name, decide)
        self._files.forget(name)
        for version in versions:
            if self._cache.get(version.digest):
                self._loader.retire(version.digest)

    async def pin(self, name: str, version: Version) -> CachedAdapter:
        """Return a version pinned, after fetching and loading it if it is not in memory."""
        if cached := self._cache.pin(version.digest):
            return cached

        async def load(read: Callable[[], AdapterContents]) -> CachedAdapter:
            return self._cache.pin(version.digest) or await self._loader.load(
                await asyncio.to_thread(read)
            )

        # Requests share one download, and it runs outside the cache's lock.
        async with self._download_lock(version.digest):
            if cached := self._cache.pin(version.digest):
                return cached
            with naming_adapter(name), logging_store_errors():
                async with self.fetch(name, version) as read:
                    return await self._loader.under_cache_lock(load(read))

    def pin_fallback(self, name: str) -> tuple[Version, CachedAdapter] | None:
        """While the store is down, pin a loaded version that has traffic or had it until now."""
        outgoing = sorted(self._outgoing.get(name, ()), key=lambda version: -version.number)
        for version in [*self.release_log.get(name).live, *outgoing]:
            if cached := self._cache.pin(version.digest):
                return version, cached
        return None

    def fetch(
        self, name: str, version: Version
    ) -> AbstractAsyncContextManager[Callable[[], AdapterContents]]:
        self.release_log.check_store_is_up()
        return self._files.fetch(name, version.digest)

    def is_referenced(self, digest: str) -> bool:
        """Return whether a version with this digest has traffic, or is still being replaced."""
        live = (release.live for release in self.release_log.releases().values())
        groups = (*live, *self._outgoing.values())
        return any(version.digest == digest for group in groups for version in group)

    @asynccontextmanager
    async def _download_lock(self, digest: str) -> AsyncIterator[None]:
        """Hold the lock for downloading `digest`. Waiters give up once the store is down."""
        lock = self._download_locks.setdefault(digest, asyncio.Lock())
        while True:
            self.release_log.check_store_is_up()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await lock.acquire()
                break
        try:
            yield
        finally:
            lock.release()

    def _on_change(self, name: str, before: list[Version]) -> None:
        """Load a name's new versions ahead of requests, if its old ones are loaded here."""
        if loaded := {version for version in before if self._cache.get(version.digest)}:
            self._outgoing.setdefault(name, set()).update(loaded)
        if name in self._outgoing:
            self._loader.in_background(self._replace_outgoing(name))

    async def _replace_outgoing(self, name: str) -> None:
        """Load the versions that now have traffic, and then retire those that lost it."""
        release = self.release_log.get(name)
        revision = release.revision
        while release.revision == revision:  # or a later change has taken this over
            try:
                for version in release.live:
                    if self._cache.get(version.digest) is None:
                        self._loader.unpin(await self.pin(name, version))
            except StoreError:
                await asyncio.sleep(1)
                continue
            except TokenlineError as error:
                logger.warning("The new version of %s does not load: %s", shown(name), error)
            if release.revision == revision:
                for version in self._outgoing.pop(name, ()):
                    self._loader.retire(version.digest)
            return
