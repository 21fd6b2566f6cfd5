"""The entry point of this package, for the engine and the routes."""

import contextlib
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenline.contract import AdapterHost
from tokenline.errors import BadRequestError, StartupError, TokenlineError, shown

from . import sources
from .archive import check_upload_size
from .cache import AdapterCache
from .loader import CheckTokenizer, Loader, naming_adapter
from .releases import ChangeContext, Release, Traffic, Version, no_such_adapter
from .resolver import MayUse, Resolver, any_name
from .sources import SizeLimits
from .store import AdapterStore
from .versions import Versions
from .watched import WatchedDirectory

_NO_CONTEXT = ChangeContext()


@dataclass(frozen=True)
class Entry:
    """One name in the list of adapters, described by its main version or its watched folder."""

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
        """Whether the bare name resolves: it is a folder, or one of its versions has traffic."""
        return bool(self.traffic) or self.etag is None  # only a folder has no ETag


class AdapterRegistry:
    """Resolves adapters for requests, and adds, lists and removes them for the routes.

    Call `start` before use and `stop` at the end. `sources` maps the names to load at start-up to
    their sources. `check_tokenizer(digest, files)` may refuse an adapter by raising `AdapterError`.
    """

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
        self._cache = AdapterCache(runner, budget_bytes)
        self.stats = self._cache.stats
        self.is_persistent = bool(store)
        self._loader = Loader(self._cache, check_tokenizer, self._is_referenced)
        self._versions = Versions(AdapterStore(store) if store else None, self._loader)
        self._release_log = self._versions.release_log
        self._watched = WatchedDirectory(directory, self._loader)
        resolver = Resolver(self._versions, self._watched, self._loader)
        self.use, self.has = resolver.use, resolver.has
        self._initial_sources = sources
        self._limits = SizeLimits(budget_bytes, max_upload_bytes)

    @property
    def is_store_up(self) -> bool | None:
        return self._release_log.is_store_up if self.is_persistent else None

    @property
    def num_refused_folders(self) -> int:
        return sum(folder.refusal is not None for folder in self._watched.seen.values())

    async def start(self) -> None:
        """Read the store, and load `sources`. Watched folders load only when they are asked for."""
        await self._release_log.start()
        context = ChangeContext(by="TOKENLINE_ADAPTERS")
        for name, source in self._initial_sources.items():
            try:
                await self._push(
                    name, sources.open_source(source, self._limits), context, is_initial=True
                )
            except TokenlineError as error:
                await self.stop()
                raise StartupError(f"TOKENLINE_ADAPTERS: {name}={source}: {error}") from None

    async def stop(self) -> None:
        await self._versions.stop()
        await self._loader.stop()

    async def entries(self) -> list[Entry]:
        found = {name: self._folder_entry(name) for name in await self._watched.names()}
        for name, release in self._release_log.releases().items():
            if release.traffic or name not in found:
                found[name] = self._entry(name, release.main)
        return [found[name] for name in sorted(found)]

    def is_loaded(self, digest: str | None) -> bool:
        return self._cache.get(digest) is not None

    def check_upload_size(self, size_bytes: int) -> None:
        check_upload_size(size_bytes, self._limits.upload_bytes)

    async def release(self, name: str, may_use: MayUse = any_name) -> Release:
        """Return the name's latest versions and traffic. A watched folder has no versions."""
        await self._release_log.refresh()
        if may_use(name) and (
            self._release_log.get(name).versions or await self._watched.find(name)
        ):
            return self._release_log.get(name)
        raise no_such_adapter(name)

    async def put(
        self, name: str, source: str, context: ChangeContext = _NO_CONTEXT, *, activate: bool = True
    ) -> Entry:
        """Add a version from a folder, a hub id or a URL. If that fails, nothing changes."""
        return await self._push(
            name, sources.open_source(source, self._limits), context, activate=activate
        )

    async def upload(
        self,
        name: str,
        tar: AsyncIterable[bytes],
        context: ChangeContext = _NO_CONTEXT,
        *,
        activate: bool = True,
        check_files: sources.CheckFiles | None = None,
    ) -> Entry:
        """Add a version from a tar. `check_files` runs on a thread first, and may raise."""
        receiving = sources.receive(tar, self._limits, check_files)
        return await self._push(name, receiving, context, activate=activate, param=None)

    async def set_traffic(
        self, name: str, traffic: Mapping[int, float], context: ChangeContext = _NO_CONTEXT
    ) -> Release:
        await self._check_has_versions(name, "it has no versions")
        await self._versions.set_traffic(name, traffic, context)
        return self._release_log.get(name)

    async def remove(self, name: str, context: ChangeContext = _NO_CONTEXT) -> None:
        await self._check_has_versions(name, "delete that folder")
        await self._versions.remove(name, context)

    async def _push(
        self,
        name: str,
        fetching: contextlib.AbstractAsyncContextManager[sources.IncomingFiles],
        context: ChangeContext,
        *,
        activate: bool = True,
        is_initial: bool = False,
        param: str | None = "source",
    ) -> Entry:
        if not sources.is_name(name):
            message = f"an adapter's name must be {sources.NAME_RULE}, not {shown(name)}"
            raise BadRequestError(message, param="name")
        if context.if_match or context.if_none_match:  # spare the transfer if they fail already
            await self._release_log.refresh()
            context.check(name, self._release_log.get(name))
        with naming_adapter(name, param):
            async with fetching as incoming:
                version = await self._versions.push(
                    name, incoming, context, activate=activate, is_initial=is_initial
                )
        return self._entry(name, version)

    async def _check_has_versions(self, name: str, advice: str) -> None:
        self._release_log.check_store_is_up()
        if not (await self.release(name)).versions:
            message = f"adapter {shown(name)} is a folder in TOKENLINE_ADAPTER_DIR: {advice}"
            raise BadRequestError(message, param="name")

    def _entry(self, name: str, version: Version | None) -> Entry:
        release = self._release_log.get(name)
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

    def _is_referenced(self, digest: str) -> bool:
        folders = self._watched.seen.values()
        return self._versions.is_referenced(digest) or any(
            folder.digest == digest for folder in folders
        )
