"""Keeps adapters loaded in the runner, within a byte budget.

Only the holder of `AdapterCache.lock` loads or unloads, so loads go one at a time and in order of
arrival. A request pins the adapter that it uses, and a pinned adapter is never unloaded. The budget
is exceeded only during one load: when the runner took more memory than was estimated, or when old
weights are kept in case the new ones fail.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tokenline.contract import AdapterHost
from tokenline.errors import TokenlineError

from .folder import AdapterContents, check_size

logger = logging.getLogger("tokenline")


@dataclass
class CacheStats:
    """The cache's counters, for the metrics."""

    loads: int = 0
    hits: int = 0
    evictions: int = 0
    size_bytes: int = 0


@dataclass(eq=False)
class CachedAdapter:
    """A loaded adapter, with what a request needs to know of it."""

    digest: str
    vocab_size: int
    tokenizer_files: Mapping[str, bytes]  # empty if it brings none
    tokenizer_digest: str
    size_bytes: int
    num_pins: int


class AdapterCache:
    """The loaded adapters by digest. It evicts the least recently used one that is not pinned."""

    def __init__(self, runner: AdapterHost, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.stats = CacheStats()
        self.lock = asyncio.Lock()
        self._runner = runner
        self._by_digest: dict[str, CachedAdapter] = {}  # least recently used first
        # A load waits for these, so they take no new pins: steady traffic would starve it.
        self._draining: set[CachedAdapter] = set()
        self._unpinned = asyncio.Event()

    def get(self, digest: str | None) -> CachedAdapter | None:
        return self._by_digest.get(digest or "")

    def pin(self, digest: str | None) -> CachedAdapter | None:
        """Pin a loaded adapter. Return None if the caller must take the lock and call `load`."""
        cached = self.get(digest)
        if cached is None or cached in self._draining:
            return None
        cached.num_pins += 1
        self._by_digest[cached.digest] = self._by_digest.pop(cached.digest)
        self.stats.hits += 1
        return cached

    def unpin(self, cached: CachedAdapter) -> None:
        cached.num_pins -= 1
        if not cached.num_pins:
            self._unpinned.set()

    async def load(
        self, contents: AdapterContents, replacing: CachedAdapter | None = None
    ) -> CachedAdapter:
        """Load an adapter once there is room, and return it pinned. The caller holds the lock.

        `replacing` stays in memory until the load has succeeded, if the budget allows that.
        """
        if cached := self.pin(contents.adapter.digest):
            return cached
        size_bytes = contents.size_bytes
        check_size(size_bytes, self.budget_bytes)
        await self._make_room(size_bytes, keep=replacing)
        loading = asyncio.create_task(self._load_into_runner(contents))
        try:
            cached = await asyncio.shield(loading)
            check_size(cached.size_bytes, self.budget_bytes)
            if replacing:  # move it to the front, to be evicted first
                self._by_digest = {replacing.digest: replacing, **self._by_digest}
            await self._make_room(0)
        except BaseException:
            # A runner's load cannot be cancelled, so wait for its end and undo it.
            with contextlib.suppress(Exception):
                await self.unload(await loading)
            raise
        self._by_digest[cached.digest] = cached
        return cached

    async def unload(self, cached: CachedAdapter) -> None:
        """Free an adapter in the runner. The caller holds the lock."""
        self._by_digest.pop(cached.digest, None)
        self.stats.size_bytes -= cached.size_bytes
        unloading = asyncio.create_task(self._runner.unload_adapter(cached.digest))
        try:
            await asyncio.shield(unloading)
        except TokenlineError as error:
            logger.warning("The runner could not unload an adapter: %s", error)
        except asyncio.CancelledError:
            await asyncio.wait([unloading])  # the lock's next holder may load the same digest
            raise

    async def _load_into_runner(self, contents: AdapterContents) -> CachedAdapter:
        loaded = await self._runner.load_adapter(contents.adapter)
        cached = CachedAdapter(
            digest=contents.adapter.digest,
            vocab_size=loaded.vocab_size,
            tokenizer_files=contents.tokenizer_files,
            tokenizer_digest=contents.tokenizer_digest,
            size_bytes=loaded.size_bytes + contents.tokenizer_bytes,
            num_pins=1,
        )
        self.stats.size_bytes += cached.size_bytes
        self.stats.loads += 1
        return cached

    async def _make_room(self, size_bytes: int, keep: CachedAdapter | None = None) -> None:
        """Evict adapters until `size_bytes` more fit. If all are pinned, wait for them."""
        try:
            while (excess := self.stats.size_bytes + size_bytes - self.budget_bytes) > 0:
                others = [cached for cached in self._by_digest.values() if cached is not keep]
                if keep and not keep.num_pins and excess <= keep.size_bytes:
                    return  # its room is enough, and is taken once the load has succeeded
                if idle := next((cached for cached in others if not cached.num_pins), None):
                    self.stats.evictions += 1
                    await self.unload(idle)
                    continue
                # All are pinned. Drain just enough of them, the replaced one first.
                for cached in [keep, *others] if keep else others:
                    if sum(draining.size_bytes for draining in self._draining) < excess:
                        self._draining.add(cached)
                self._unpinned.clear()
                await self._unpinned.wait()
                self._draining.intersection_update(self._by_digest.values())
        finally:
            self._draining.clear()
