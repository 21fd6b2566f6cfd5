"""Resolves the adapter that a request names to weights in memory.

A name leads to a version or a watched folder, and that to a digest in the cache. A request keeps
the weights that it pinned, whatever happens to the name.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tokenline.errors import NotFoundError, shown

from . import blend
from .cache import CachedAdapter
from .folder import AdapterContents
from .loader import Loader, naming_adapter
from .releases import Version, no_such_adapter
from .store import StoreError, logging_store_errors
from .versions import Versions
from .watched import Subfolder, WatchedDirectory

MayUse = Callable[[str], bool]
_NAME_AT_VERSION = re.compile(r"(?P<name>.+)@(?P<number>[1-9][0-9]{0,17})", re.DOTALL)


def any_name(name: str) -> bool:
    return True


@dataclass(frozen=True)
class PinnedAdapter:
    """The weights that one request has pinned."""

    name: str | None  # None for a blend
    version: int | None  # None for a blend or a watched folder
    digest: str
    vocab_size: int
    tokenizer_files: Mapping[str, bytes]
    tokenizer_digest: str


@dataclass(frozen=True)
class _Found:
    name: str
    target: Version | Subfolder
    is_explicit: bool = False  # the request named the version


class Resolver:
    """Finds and pins the adapter, version or blend that a request asks for."""

    def __init__(self, versions: Versions, watched: WatchedDirectory, loader: Loader) -> None:
        self._versions = versions
        self._release_log = versions.release_log
        self._watched = watched
        self._loader = loader
        self._cache = loader.cache

    @contextlib.asynccontextmanager
    async def use(
        self,
        choice: str | Mapping[str, float],
        user: str | None = None,
        may_use: MayUse = any_name,
    ) -> AsyncIterator[PinnedAdapter]:
        """Pin `name`, `name@2` or a blend of those. This waits if the cache is full of pinned ones.

        One `user` stays on one version. A name that `may_use` refuses does not exist.
        """
        name = number = None
        if isinstance(choice, str):
            found = await self._find(choice, user, may_use)
            name = found.name
            number, cached = await self._pin(found)
        else:
            blend.check_weights(choice)
            parts = {part: await self._find(part, user, may_use) for part in choice}
            cached = await self._pin_blend(parts, choice)
        try:
            yield PinnedAdapter(
                name=name,
                version=number,
                digest=cached.digest,
                vocab_size=cached.vocab_size,
                tokenizer_files=cached.tokenizer_files,
                tokenizer_digest=cached.tokenizer_digest,
            )
        finally:
            self._loader.unpin(cached)

    async def has(self, choice: str, may_use: MayUse = any_name) -> bool:
        try:
            await self._find(choice, None, may_use)
        except NotFoundError:
            return False
        return True

    async def _find(self, choice: str, user: str | None, may_use: MayUse) -> _Found:
        if found := await self._look_up(choice, user, may_use):
            return found
        await self._release_log.refresh()  # another replica may have just taken a push
        if found := await self._look_up(choice, user, may_use):
            return found
        if may_use(choice) and (newest := self._release_log.get(choice).newest):
            explicit = shown(f"{choice}@{newest.number}", 160)
            message = f"no version of adapter {shown(choice)} has traffic yet; try {explicit}"
            raise NotFoundError(message, param="adapter")
        raise no_such_adapter(choice)

    async def _look_up(self, choice: str, user: str | None, may_use: MayUse) -> _Found | None:
        """Look `choice` up as a name, and then as `name@2`. A name may itself hold an @."""
        if may_use(choice):
            if (release := self._release_log.get(choice)).traffic:
                return _Found(choice, release.choose(choice, user))
            if folder := await self._watched.find(choice):
                return _Found(choice, folder)
        if (match := _NAME_AT_VERSION.fullmatch(choice)) and may_use(match["name"]):
            version = self._release_log.get(match["name"]).versions.get(int(match["number"]))
            return _Found(match["name"], version, is_explicit=True) if version else None
        return None

    async def _pin(self, found: _Found) -> tuple[int | None, CachedAdapter]:
        """Return the version's number, if it has one, and the pinned weights."""
        if isinstance(found.target, Subfolder):
            return None, await self._watched.pin(found.name, found.target)
        try:
            return found.target.number, await self._versions.pin(found.name, found.target)
        except StoreError:
            if found.is_explicit or not (fallback := self._versions.pin_fallback(found.name)):
                raise
            version, cached = fallback
            return version.number, cached

    async def _pin_blend(
        self, parts: Mapping[str, _Found], weights: Mapping[str, float]
    ) -> CachedAdapter:
        # A blend's digest comes from those of its parts, and a folder's is known once it loads.
        for part in parts.values():
            folder = part.target
            if isinstance(folder, Subfolder) and (folder.has_changed or folder.digest is None):
                self._loader.unpin(await self._watched.pin(part.name, folder))

        def pin() -> CachedAdapter | None:
            digests = ((str(part.target.digest), weights[name]) for name, part in parts.items())
            return self._cache.pin(blend.blend_digest(digests))

        async def load() -> CachedAdapter:
            if cached := pin():
                return cached
            # A runner keeps tensors in a form of its own, so the parts are read again.
            contents = {}
            for name, read in readers.items():
                with naming_adapter(name):
                    contents[name] = await asyncio.to_thread(read)
            with naming_adapter(dict(weights)):
                blended = await asyncio.to_thread(blend.blend, contents, weights)
                return await self._cache.load(blended)

        if cached := pin():
            return cached
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(logging_store_errors())
            readers: dict[str, Callable[[], AdapterContents]] = {}
            for name, part in parts.items():
                if isinstance(part.target, Subfolder):
                    readers[name] = partial(self._watched.read_again, part.target)
                else:
                    fetching = self._versions.fetch(part.name, part.target)
                    readers[name] = await stack.enter_async_context(fetching)
            return await self._loader.under_cache_lock(load())
