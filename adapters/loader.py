"""Loads adapters under the cache's lock, and frees those that no name refers to any more."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any

from tokenline.errors import AdapterError, shown

from .cache import AdapterCache, CachedAdapter
from .folder import AdapterContents

CheckTokenizer = Callable[[str, Mapping[str, bytes]], Awaitable[object]]


class Loader:
    """Loads watched folders, versions and blends into the cache, and unloads replaced weights.

    `is_referenced(digest)` says whether some name still resolves to that content.
    """

    def __init__(
        self,
        cache: AdapterCache,
        check_tokenizer: CheckTokenizer | None,
        is_referenced: Callable[[str], bool],
    ) -> None:
        self.cache = cache
        self._check_tokenizer = check_tokenizer
        self._is_referenced = is_referenced
        self._retired: set[str] = set()  # digests to unload once they are unpinned
        self._tasks: set[asyncio.Task[None]] = set()

    async def under_cache_lock(self, work: Coroutine[Any, Any, CachedAdapter]) -> CachedAdapter:
        """Run `work` under the cache lock. If the caller is cancelled, release what it pinned."""

        async def run() -> CachedAdapter:
            async with self.cache.lock:
                return await work

        def abandon(task: asyncio.Task[CachedAdapter]) -> None:
            work.close()
            if not task.cancelled() and not task.exception():
                self.unpin(task.result())

        # A task of its own is cancelled just once, so its clean-up cannot be interrupted.
        task = asyncio.create_task(run())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            task.add_done_callback(abandon)
            raise

    async def load(self, contents: AdapterContents, replacing: str | None = None) -> CachedAdapter:
        """Check the tokenizer, load the adapter and return it pinned. The caller holds the lock.

        The adapter with the digest `replacing` stays in memory if this fails.
        """
        if contents.tokenizer_files and self._check_tokenizer:
            await self._check_tokenizer(contents.tokenizer_digest, contents.tokenizer_files)
        return await self.cache.load(contents, replacing=self.cache.get(replacing))

    def unpin(self, cached: CachedAdapter) -> None:
        self.cache.unpin(cached)
        if not cached.num_pins and cached.digest in self._retired:
            self.retire(cached.digest)

    def retire(self, digest: str | None) -> None:
        """Unload an adapter once no request uses it, unless a name still refers to it."""
        if digest:
            self._retired.add(digest)
            self.in_background(self._unload_retired(digest))

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _unload_retired(self, digest: str) -> None:
        async with self.cache.lock:
            cached = self.cache.get(digest)
            if cached and cached.num_pins:
                return  # the last `unpin` retires it again
            self._retired.discard(digest)
            if cached and not self._is_referenced(digest):
                await self.cache.unload(cached)


@contextlib.contextmanager
def naming_adapter(choice: object, param: str | None = "adapter") -> Iterator[None]:
    """Put the adapter's name in front of any `AdapterError`, and blame the field `param`."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"adapter {shown(choice)}: {error}", param=param) from None
