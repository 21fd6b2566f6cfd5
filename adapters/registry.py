"""Adapters by name: puts the parts of this package together, for the engine and the routes."""

import contextlib
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenline.contract import AdapterHost
from tokenline.errors import BadRequestError, StartupError, TokenlineError, shown

from . import sources
from .archive import check_upload_size
from .cache import Cache
from .loader import CheckTokenizer, Loader, blamed_on
from .releases import Release, Terms, Traffic, Version, no_such_adapter
from .resolver import MayUse, Resolver, any_name
from .sources import Limits
from .store import Store
from .versions import Versions
from .watched import WatchedDirectory

_NO_TERMS = Terms()


@dataclass(frozen=True)
class Entry:
    """A name in the listing, described by its main version or its folder."""

    name: str
    digest: str | None  # None, like `rank`, until a folder is first loaded
    rank: int | None
    loaded: bool
    version: int | None = None
    traffic: Traffic = field(default_factory=dict)
    etag: str | None = None
    persistent: bool = True
    refusal: str | None = None

    @property
    def takes_requests(self) -> bool:
        """False for a name whose versions have no traffic yet. Only a folder has no ETag."""
        return bool(self.traffic) or self.etag is None


class AdapterRegistry:
    """The one way to adapters, for requests and for the routes that change them."""

    def __init__(
        self,
        runner: AdapterHost,
        sources: Mapping[str, str],
        directory: Path | None,
        budget_bytes: int,
        check_tokenizer: CheckTokenizer | None = None,
        *,
        store: str | None = None,
        max_upload_bytes: int = 2 << 30,
    ) -> None:
        """`check_tokenizer(digest, files)` may refuse an adapter by raising `AdapterError`."""
        self._cache = Cache(runner, budget_bytes)
        self.stats = self._cache.stats
        self.is_persistent = bool(store)
        self._loader = Loader(self._cache, check_tokenizer, self._is_named)
        self._versions = Versions(Store(store) if store else None, self._loader)
        self._ledger = self._versions.ledger
        self._watched = WatchedDirectory(directory, self._loader)
        resolver = Resolver(self._versions, self._watched, self._loader)
        self.use, self.has = resolver.use, resolver.has
        self._initial_sources = sources
        self._limits = Limits(budget_bytes, max_upload_bytes)

    @property
    def is_store_up(self) -> bool | None:
        return self._ledger.is_store_up if self.is_persistent else None

    @property
    def num_refused_folders(self) -> int:
        return sum(folder.refusal is not None for folder in self._watched.seen.values())

    async def start(self) -> None:
        """Read the store, and load the adapters that were named. The directory is not looked at."""
        await self._ledger.start()
        terms = Terms(by="TOKENLINE_ADAPTERS")
        for name, source in self._initial_sources.items():
            try:
                await self._push(
                    name, sources.open_source(source, self._limits), terms, is_seed=True
                )
            except TokenlineError as error:
                await self.stop()
                raise StartupError(f"TOKENLINE_ADAPTERS: {name}={source}: {error}") from None

    async def stop(self) -> None:
        await self._versions.stop()
        await self._loader.stop()

    async def entries(self) -> list[Entry]:
        found = {name: self._folder_entry(name) for name in await self._watched.names()}
        for name, release in self._ledger.releases().items():
            if release.traffic or name not in found:
                found[name] = self._entry(name, release.main)
        return [found[name] for name in sorted(found)]

    def is_loaded(self, digest: str | None) -> bool:
        return self._cache.get(digest) is not None

    def check_upload_size(self, size_bytes: int) -> None:
        check_upload_size(size_bytes, self._limits.upload_bytes)

    async def release(self, name: str, may_use: MayUse = any_name) -> Release:
        """The name's latest state. A watched folder has no versions."""
        await self._ledger.refresh()
        if may_use(name) and (self._ledger.get(name).versions or await self._watched.find(name)):
            return self._ledger.get(name)
        raise no_such_adapter(name)

    async def put(
        self, name: str, source: str, terms: Terms = _NO_TERMS, *, activate: bool = True
    ) -> Entry:
        """Add a version from a folder, a hub id or a URL. If that fails, nothing changes."""
        return await self._push(
            name, sources.open_source(source, self._limits), terms, activate=activate
        )

    async def upload(
        self,
        name: str,
        tar: AsyncIterable[bytes],
        terms: Terms = _NO_TERMS,
        *,
        activate: bool = True,
        check_files: sources.CheckFiles | None = None,
    ) -> Entry:
        """Like `put`. `check_files` runs on a thread, before any file is parsed, and may raise."""
        receiving = sources.receive(tar, self._limits, check_files)
        return await self._push(name, receiving, terms, activate=activate, param=None)

    async def set_traffic(
        self, name: str, traffic: Mapping[int, float], terms: Terms = _NO_TERMS
    ) -> Release:
        await self._check_has_versions(name, "it has no versions")
        await self._versions.set_traffic(name, traffic, terms)
        return self._ledger.get(name)

    async def remove(self, name: str, terms: Terms = _NO_TERMS) -> None:
        await self._check_has_versions(name, "delete that folder")
        await self._versions.remove(name, terms)

    async def _push(
        self,
        name: str,
        fetching: contextlib.AbstractAsyncContextManager[sources.Incoming],
        terms: Terms,
        *,
        activate: bool = True,
        is_seed: bool = False,
        param: str | None = "source",
    ) -> Entry:
        if not sources.is_name(name):
            message = f"an adapter's name must be {sources.NAME_RULE}, not {shown(name)}"
            raise BadRequestError(message, param="name")
        if terms.if_match or terms.if_none_match:  # spare the transfer if they fail already
            await self._ledger.refresh()
            terms.check(name, self._ledger.get(name))
        with blamed_on(name, param):
            async with fetching as incoming:
                version = await self._versions.push(
                    name, incoming, terms, activate=activate, is_seed=is_seed
                )
        return self._entry(name, version)

    async def _check_has_versions(self, name: str, advice: str) -> None:
        self._ledger.check_store_is_up()
        if not (await self.release(name)).versions:
            message = f"adapter {shown(name)} is a folder in TOKENLINE_ADAPTER_DIR: {advice}"
            raise BadRequestError(message, param="name")

    def _entry(self, name: str, version: Version | None) -> Entry:
        release = self._ledger.get(name)
        return Entry(
            name=name,
            digest=version.digest if version else None,
            rank=version.rank if version else None,
            loaded=version is not None and self.is_loaded(version.digest),
            version=version.number if version else None,
            traffic=release.traffic,
            etag=release.etag,
            persistent=self.is_persistent,
        )

    def _folder_entry(self, name: str) -> Entry:
        if (folder := self._watched.seen.get(name)) is None:
            return Entry(name, None, None, loaded=False)
        loaded = self.is_loaded(folder.digest)
        return Entry(name, folder.digest, folder.rank, loaded, refusal=folder.refusal)

    def _is_named(self, digest: str) -> bool:
        folders = self._watched.seen.values()
        return self._versions.is_named(digest) or any(one.digest == digest for one in folders)
