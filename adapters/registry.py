"""Adapters by name. A name leads to a version or a watched folder, and that to a digest.

A request keeps the weights that it pinned, whatever happens to the name.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tokenline.contract import Runner
from tokenline.errors import BadRequestError, NotFoundError, StartupError, TokenlineError, shown

from . import blend, sources
from .archive import check_upload_size
from .cache import Cache, Held
from .loader import CheckTokenizer, Loader, blamed_on
from .releases import Release, Terms, Traffic, Version, no_such_adapter
from .sources import Limits
from .store import Store, StoreError, logging_store_errors
from .versions import Versions
from .watched import Subfolder, WatchedDirectory

MayUse = Callable[[str], bool]
_PINNED = re.compile(r"(?P<name>.+)@(?P<number>[1-9][0-9]{0,17})", re.DOTALL)
_NO_TERMS = Terms()


def _anything(name: str) -> bool:
    return True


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


@dataclass(frozen=True)
class Used:
    """The weights that one request has pinned."""

    name: str | None  # None for a blend
    version: int | None  # None for a blend or a watched folder
    digest: str
    vocab_size: int
    tokenizer_files: Mapping[str, bytes]
    tokenizer_digest: str
    invocation_ids: Sequence[int]


@dataclass(frozen=True)
class _Found:
    name: str
    target: Version | Subfolder
    is_pinned: bool = False  # the request named the version


class AdapterRegistry:
    """The one way to adapters, for requests and for the routes that change them."""

    def __init__(
        self,
        runner: Runner,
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

    @contextlib.asynccontextmanager
    async def use(
        self,
        choice: str | Mapping[str, float],
        user: str | None = None,
        may_use: MayUse = _anything,
    ) -> AsyncIterator[Used]:
        """Pin `name`, `name@2` or a blend of those. This waits if the cache is full of pinned ones.

        One `user` stays on one version. A name that `may_use` refuses does not exist.
        """
        name = number = None
        if isinstance(choice, str):
            found = await self._find(choice, user, may_use)
            name, (number, held) = found.name, await self._pin(found)
        else:
            blend.check_weights(choice)
            parts = {part: await self._find(part, user, may_use) for part in choice}
            held = await self._pin_blend(parts, choice)
        try:
            yield Used(
                name=name,
                version=number,
                digest=held.digest,
                vocab_size=held.vocab_size,
                tokenizer_files=held.tokenizer_files,
                tokenizer_digest=held.tokenizer_digest,
                invocation_ids=held.invocation_ids,
            )
        finally:
            self._loader.unpin(held)

    async def has(self, choice: str, may_use: MayUse = _anything) -> bool:
        try:
            await self._find(choice, None, may_use)
        except NotFoundError:
            return False
        return True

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

    async def release(self, name: str, may_use: MayUse = _anything) -> Release:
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
        is_trusted: bool = True,
    ) -> Entry:
        """Like `put`. Only a trusted sender's weights may be a pickle."""
        receiving = sources.receive(tar, self._limits, allow_pickle=is_trusted)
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

    async def _find(self, choice: str, user: str | None, may_use: MayUse) -> _Found:
        if found := await self._look_up(choice, user, may_use):
            return found
        await self._ledger.refresh()  # another replica may have just taken a push
        if found := await self._look_up(choice, user, may_use):
            return found
        if may_use(choice) and (newest := self._ledger.get(choice).newest):
            pinned = shown(f"{choice}@{newest.number}", 160)
            message = f"no version of adapter {shown(choice)} has traffic yet; try {pinned}"
            raise NotFoundError(message, param="adapter")
        raise no_such_adapter(choice)

    async def _look_up(self, choice: str, user: str | None, may_use: MayUse) -> _Found | None:
        """A name may hold an @, so the whole text is tried as a name first."""
        if may_use(choice):
            if (release := self._ledger.get(choice)).traffic:
                return _Found(choice, release.choose(choice, user))
            if folder := await self._watched.find(choice):
                return _Found(choice, folder)
        if (pin := _PINNED.fullmatch(choice)) and may_use(pin["name"]):
            version = self._ledger.get(pin["name"]).versions.get(int(pin["number"]))
            return _Found(pin["name"], version, is_pinned=True) if version else None
        return None

    async def _pin(self, found: _Found) -> tuple[int | None, Held]:
        if isinstance(found.target, Subfolder):
            return None, await self._watched.pin(found.name, found.target)
        try:
            return found.target.number, await self._versions.pin(found.name, found.target)
        except StoreError:
            if found.is_pinned or not (stand_in := self._versions.pin_stand_in(found.name)):
                raise
            return stand_in[0].number, stand_in[1]

    async def _pin_blend(self, parts: Mapping[str, _Found], weights: Mapping[str, float]) -> Held:
        for part in parts.values():
            folder = part.target
            if isinstance(folder, Subfolder) and (folder.has_changed or folder.digest is None):
                self._loader.unpin(await self._watched.pin(part.name, folder))

        def pin() -> Held | None:
            digests = ((str(part.target.digest), weights[name]) for name, part in parts.items())
            return self._cache.pin(blend.blend_digest(digests))

        async def load() -> Held:
            if held := pin():
                return held
            # A runner keeps tensors in a form of its own, so the parts are read again.
            contents = {}
            for name, read in readers.items():
                with blamed_on(name):
                    contents[name] = await asyncio.to_thread(read)
            with blamed_on(dict(weights)):
                blended = await asyncio.to_thread(blend.blend, contents, weights)
                return await self._cache.load(blended)

        if held := pin():
            return held
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(logging_store_errors())
            readers = {}
            for name, part in parts.items():
                if isinstance(part.target, Subfolder):
                    readers[name] = partial(self._watched.read_again, part.target)
                else:
                    fetching = self._versions.fetch(part.name, part.target)
                    readers[name] = await stack.enter_async_context(fetching)
            return await self._loader.in_turn(load())
