"""Adapters by name. A name leads to a folder, and the folder's content to a digest in the cache.

A subfolder of the adapter directory is watched: each request compares its stamp with the one that
was loaded, and new files are read once they have been still for a moment. Any other source stands
for the content that it had when it was added. A name moves to new content only once that has
loaded, and a request keeps what it pinned.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenline.contract import Runner
from tokenline.errors import (
    AdapterError,
    BadRequestError,
    NotFoundError,
    StartupError,
    TokenlineError,
    shown,
)

from . import blend, sources, stillness
from .cache import Cache, Held
from .folder import Contents, Stamp, read_folder, stamp_folder

MAX_WAIT_SECONDS = 10.0  # for files that are being written, when there are no old weights
logger = logging.getLogger("tokenline")


@dataclass(frozen=True)
class Entry:
    name: str
    digest: str | None  # None, like `rank`, until it is first loaded
    rank: int | None
    loaded: bool


@dataclass
class _Source:
    folder: Path
    is_watched: bool = False
    digest: str | None = None  # of the last content that loaded
    rank: int | None = None
    stamp: Stamp | None = None  # of the last content that was judged
    refusal: str | None = None  # why that content is not served
    clock: stillness.Clock = field(default_factory=stillness.Clock)


class _BeingWrittenError(Exception):
    """A watched folder changed a moment ago, and none of its old weights are in memory."""


class AdapterRegistry:
    def __init__(
        self,
        runner: Runner,
        sources: Mapping[str, str],
        directory: Path | None,
        budget_bytes: int,
        check_tokenizer: Callable[[str, Mapping[str, bytes]], Awaitable[object]] | None = None,
    ) -> None:
        """`check_tokenizer(digest, files)` may refuse an adapter by raising `AdapterError`."""
        self._check_tokenizer = check_tokenizer
        self._cache = Cache(runner, budget_bytes)
        self.stats = self._cache.stats
        self._initial_sources = sources
        self._directory = directory
        self._added: dict[str, _Source] = {}
        self._watched: dict[str, _Source] = {}
        self._retired: set[str] = set()  # digests that lost a name
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Load the adapters that were named. The directory is not looked at."""
        for name, source in self._initial_sources.items():
            try:
                await self.put(name, source)
            except TokenlineError as error:
                raise StartupError(f"TOKENLINE_ADAPTERS: {name}={source}: {error}") from None

    @contextlib.asynccontextmanager
    async def use(self, choice: str | Mapping[str, float]) -> AsyncIterator[Held]:
        """Pin an adapter or a blend. This waits if the cache is full of pinned ones."""
        held = await (self._pin(choice) if isinstance(choice, str) else self._pin_blend(choice))
        try:
            yield held
        finally:
            self._unpin(held)

    async def entries(self) -> list[Entry]:
        names = []
        if self._directory:
            names = await asyncio.to_thread(sources.list_subfolders, self._directory)
        known = {name: self._watched.get(name) for name in names} | self._added
        return [self._entry(name, known[name]) for name in sorted(known)]

    async def put(self, name: str, source: str) -> Entry:
        """Add or replace a name. If that fails, the name keeps what it had."""
        if not sources.is_name(name):
            message = f"an adapter's name must be {sources.NAME_RULE}, not {shown(name)}"
            raise BadRequestError(message, param="name")
        with _blamed_on(name, "source"):
            added = _Source(await asyncio.to_thread(sources.fetch, source))
            self._unpin(await self._in_turn(self._add(name, added)))
        return self._entry(name, added)

    async def remove(self, name: str) -> None:
        if removed := self._added.pop(name, None):
            self._retire(removed.digest)
            return
        await self._find(name)
        raise BadRequestError(
            f"adapter {shown(name)} is a folder in TOKENLINE_ADAPTER_DIR: delete that folder",
            param="name",
        )

    def _entry(self, name: str, source: _Source | None) -> Entry:
        digest, rank = (source.digest, source.rank) if source else (None, None)
        return Entry(name, digest, rank, loaded=self._cache.get(digest) is not None)

    async def _find(self, name: str) -> tuple[_Source, bool]:
        """The name's source, and whether it has new files, which are no longer being written."""
        if name in self._added:
            return self._added[name], False
        if found := await asyncio.to_thread(self._look_in_directory, name):
            source = self._watched.setdefault(name, _Source(found[0], is_watched=True))
            return source, found[1] != source.stamp and source.clock.is_still(found[1])
        if gone := self._watched.pop(name, None):
            self._retire(gone.digest)
        raise NotFoundError(f"there is no adapter named {shown(name)}", param="adapter")

    def _look_in_directory(self, name: str) -> tuple[Path, Stamp] | None:
        folder = self._directory and sources.find_subfolder(self._directory, name)
        with _blamed_on(name):
            return (folder, stamp_folder(folder)) if folder else None

    async def _pin(self, name: str) -> Held:
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            source, has_changed = await self._find(name)
            if not has_changed and (held := self._cache.pin(source.digest)):
                return held
            with _blamed_on(name):
                try:
                    return await self._in_turn(self._refresh(name, source))
                except _BeingWrittenError:
                    if time.monotonic() > deadline:
                        raise AdapterError("its files are being written; try again") from None
            await asyncio.sleep(stillness.STILL_SECONDS / 8)  # out of turn, so others may load

    async def _pin_blend(self, weights: Mapping[str, float]) -> Held:
        blend.check_weights(weights)
        parts = {}
        for name in weights:
            parts[name], has_changed = await self._find(name)
            if has_changed or parts[name].digest is None:
                self._unpin(await self._pin(name))

        def pin() -> Held | None:
            digests = ((str(part.digest), weights[name]) for name, part in parts.items())
            return self._cache.pin(blend.blend_digest(digests))

        async def load() -> Held:
            parts.update((name, self._added[name]) for name in weights if name in self._added)
            if held := pin():
                return held
            # A runner keeps tensors in a form of its own, so the parts are read again.
            contents = {}
            for name, part in parts.items():
                with _blamed_on(name):
                    contents[name] = await self._read_again(part)
            with _blamed_on(dict(weights)):
                return await self._cache.load(
                    await asyncio.to_thread(blend.blend, contents, weights)
                )

        return pin() or await self._in_turn(load())

    async def _in_turn(self, work: Coroutine[Any, Any, Held]) -> Held:
        """In a task of its own, which is cancelled just once and so can tidy up."""

        async def run() -> Held:
            async with self._cache.turn:
                return await work

        def abandon(task: asyncio.Task[Held]) -> None:
            work.close()
            if not task.cancelled() and not task.exception():
                self._unpin(task.result())

        task = asyncio.create_task(run())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            task.add_done_callback(abandon)
            raise

    async def _add(self, name: str, source: _Source) -> Held:
        old = self._added.get(name)
        held = await self._load(source, old.digest if old else None)
        self._added[name] = source
        return held

    async def _refresh(self, name: str, source: _Source) -> Held:
        source = self._added.get(name, source)  # it may have been replaced during the wait
        if not source.is_watched:
            return self._cache.pin(source.digest) or await self._cache.load(
                await self._read_again(source)
            )
        stamp = await asyncio.to_thread(stamp_folder, source.folder)
        if stamp == source.stamp:
            if held := self._cache.pin(source.digest):
                return held
            if source.refusal:
                raise AdapterError(source.refusal)
        elif not source.clock.is_still(stamp):
            if held := self._cache.pin(source.digest):
                return held
            raise _BeingWrittenError
        try:
            return await self._load(source, source.digest, stamp)
        except AdapterError as error:
            if not isinstance(error.__cause__, OSError):  # those may pass by themselves
                source.stamp, source.refusal = stamp, error.message
            if held := self._cache.pin(source.digest):
                logger.warning("Adapter %s keeps its old weights: %s", shown(name), error)
                return held
            raise

    async def _load(
        self, source: _Source, old_digest: str | None, stamp: Stamp | None = None
    ) -> Held:
        """`stamp` is of the files that were found still, in a watched folder."""
        contents = await self._read(source)
        if stamp not in (None, contents.stamp):
            raise AdapterError("its files changed while they were being read")
        if contents.tokenizer_files and self._check_tokenizer:
            await self._check_tokenizer(contents.tokenizer_digest, contents.tokenizer_files)
        held = await self._cache.load(contents, replacing=self._cache.get(old_digest))
        source.digest, source.rank = held.digest, contents.adapter.rank
        source.stamp, source.refusal = contents.stamp, None
        if old_digest != held.digest:
            self._retire(old_digest)
        return held

    async def _read(self, source: _Source) -> Contents:
        return await asyncio.to_thread(read_folder, source.folder, self._cache.budget_bytes)

    async def _read_again(self, source: _Source) -> Contents:
        contents = await self._read(source)
        if contents.adapter.digest != source.digest:
            advice = "try again" if source.is_watched else "PUT it again to serve the new ones"
            raise AdapterError(f"its files have changed since they were loaded; {advice}")
        return contents

    def _unpin(self, held: Held) -> None:
        self._cache.unpin(held)
        if not held.pins and held.digest in self._retired:
            self._retire(held.digest)

    def _retire(self, digest: str | None) -> None:
        """Free it soon, unless it is in use or another name leads to it."""
        if digest:
            self._retired.add(digest)
            task = asyncio.create_task(self._unload_retired(digest))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _unload_retired(self, digest: str) -> None:
        async with self._cache.turn:
            held = self._cache.get(digest)
            if held and held.pins:
                return  # its last unpin comes back here
            self._retired.discard(digest)
            named = (*self._added.values(), *self._watched.values())
            if held and all(source.digest != digest for source in named):
                await self._cache.unload(held)


@contextlib.contextmanager
def _blamed_on(choice: object, param: str = "adapter") -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"adapter {shown(choice)}: {error}", param=param) from None
