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
from .cache import Held
from .folder import Contents
from .ledger import Ledger
from .loader import Loader, blamed_on
from .releases import Change, Release, Terms, Version, no_such_adapter
from .shelf import Shelf
from .sources import Incoming
from .store import Store, StoreError, logging_store_errors

logger = logging.getLogger("tokenline")


class Versions:
    """Joins the ledger, which says what a name means, to the shelf and the cache."""

    def __init__(self, store: Store | None, loader: Loader) -> None:
        self.ledger = Ledger(store, self._follow_change)
        self._loader = loader
        self._cache = loader.cache
        self._shelf = Shelf(store, loader.cache.budget_bytes)
        self._fetching = weakref.WeakValueDictionary[str, asyncio.Lock]()  # by digest
        self._outgoing: dict[str, set[Version]] = {}  # lost traffic to some that have not loaded

    async def stop(self) -> None:
        await self.ledger.stop()
        await self._shelf.close()

    async def push(
        self, name: str, incoming: Incoming, terms: Terms, *, activate: bool, is_seed: bool = False
    ) -> Version:
        """A seed changes nothing if any version has its content, so a restart undoes no push."""
        pushed: Version
        rank: int

        async def load(tar: IO[bytes]) -> Held:
            nonlocal rank
            contents = await asyncio.to_thread(self._shelf.pack, incoming, tar)
            rank, main = contents.adapter.rank, self.ledger.get(name).main
            return await self._loader.load(contents, main.digest if main and activate else None)

        def known(release: Release) -> Version | None:
            """Sending the newest version again makes no other, so a push can be retried."""
            candidates = release.versions.values() if is_seed else [release.newest]
            return next((v for v in candidates if v and v.digest == held.digest), None)

        def decide(release: Release) -> Change | None:
            nonlocal pushed
            terms.check(name, release)
            same = known(release)
            pushed = same or Version(release.last_number + 1, held.digest, rank)
            traffic = {pushed.number: 100.0} if activate else None
            if same is None:
                return Change(name, "push", pushed, traffic, terms.by)
            if is_seed or traffic in (None, release.traffic):
                return None
            return Change(name, "traffic", traffic=traffic, by=terms.by)

        self.ledger.check_store_is_up()
        with temporary_file() as tar, logging_store_errors():
            held = await self._loader.in_turn(load(tar))
            try:
                if not (is_seed and known(self.ledger.get(name))):
                    await self._shelf.keep(name, held.digest, incoming, tar)
                await self.ledger.commit(name, decide)
            except BaseException:
                self._loader.retire(held.digest)
                raise
            finally:
                self._loader.unpin(held)
        return pushed

    async def set_traffic(self, name: str, traffic: Mapping[int, float], terms: Terms) -> None:
        """Each version must load first, so traffic never goes to one that cannot serve."""

        def decide(release: Release) -> Change | None:
            if not release.versions:
                raise no_such_adapter(name)
            terms.check(name, release)
            shares = release.check_traffic(name, traffic)
            if shares == release.traffic:
                return None
            return Change(name, "traffic", traffic=shares, by=terms.by)

        decide(release := self.ledger.get(name))
        for version in [release.versions[number] for number in traffic if traffic[number]]:
            self._loader.unpin(await self.pin(name, version))
        with logging_store_errors():
            await self.ledger.commit(name, decide)

    async def remove(self, name: str, terms: Terms) -> None:
        def decide(release: Release) -> Change:
            if not release.versions:
                raise no_such_adapter(name)
            terms.check(name, release)
            return Change(name, "remove", by=terms.by)

        versions = list(self.ledger.get(name).versions.values())
        with logging_store_errors():
            await self.ledger.commit(name, decide)
        self._shelf.forget(name)
        for version in versions:
            if self._cache.get(version.digest):
                self._loader.retire(version.digest)

    async def pin(self, name: str, version: Version) -> Held:
        if held := self._cache.pin(version.digest):
            return held

        async def load(read: Callable[[], Contents]) -> Held:
            return self._cache.pin(version.digest) or await self._loader.load(
                await asyncio.to_thread(read)
            )

        # Requests share one download, and it runs out of turn, so that other adapters may load.
        async with self._fetching_alone(version.digest):
            if held := self._cache.pin(version.digest):
                return held
            with blamed_on(name), logging_store_errors():
                async with self.fetch(name, version) as read:
                    return await self._loader.in_turn(load(read))

    def pin_stand_in(self, name: str) -> tuple[Version, Held] | None:
        """For when the store is down: a loaded version that has traffic, or had it until now."""
        outgoing = sorted(self._outgoing.get(name, ()), key=lambda version: -version.number)
        for version in [*self.ledger.get(name).live, *outgoing]:
            if held := self._cache.pin(version.digest):
                return version, held
        return None

    def fetch(
        self, name: str, version: Version
    ) -> AbstractAsyncContextManager[Callable[[], Contents]]:
        self.ledger.check_store_is_up()
        return self._shelf.fetch(name, version.digest)

    def is_named(self, digest: str) -> bool:
        live = (release.live for release in self.ledger.releases().values())
        groups = (*live, *self._outgoing.values())
        return any(version.digest == digest for group in groups for version in group)

    @asynccontextmanager
    async def _fetching_alone(self, digest: str) -> AsyncIterator[None]:
        """Those that wait give up once the store is down, as a download may hang for long."""
        lock = self._fetching.setdefault(digest, asyncio.Lock())
        while True:
            self.ledger.check_store_is_up()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await lock.acquire()
                break
        try:
            yield
        finally:
            lock.release()

    def _follow_change(self, name: str, before: list[Version]) -> None:
        """A name that is in use here gets its new weights ahead of the requests for them."""
        if loaded := {version for version in before if self._cache.get(version.digest)}:
            self._outgoing.setdefault(name, set()).update(loaded)
        if name in self._outgoing:
            self._loader.in_background(self._hand_over(name))

    async def _hand_over(self, name: str) -> None:
        release = self.ledger.get(name)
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
