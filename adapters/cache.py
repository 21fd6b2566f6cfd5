"""The adapters that a runner holds, by digest: least recently used first, within a byte budget.

Only the holder of `turn` loads or unloads, so loads go one at a time and in order of arrival. An
adapter with pins is never unloaded. The budget is passed only while one load is being settled:
when the runner took more than was foreseen, or old weights are kept in case the new ones fail.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tokenline.contract import AdapterHost
from tokenline.errors import TokenlineError

from .folder import Contents, check_size

logger = logging.getLogger("tokenline")


@dataclass
class Stats:
    loads: int = 0
    hits: int = 0
    evictions: int = 0
    size_bytes: int = 0


@dataclass(eq=False)
class Held:
    """A loaded adapter, with what a request needs to know of it."""

    digest: str
    vocab_size: int
    tokenizer_files: Mapping[str, bytes]  # empty if it brings none
    tokenizer_digest: str
    size_bytes: int
    pins: int


class Cache:
    def __init__(self, runner: AdapterHost, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.stats = Stats()
        self.turn = asyncio.Lock()
        self._runner = runner
        self._held: dict[str, Held] = {}
        # A load waits for these, so they take no new pins: steady traffic would starve it.
        self._draining: set[Held] = set()
        self._unpinned = asyncio.Event()

    def get(self, digest: str | None) -> Held | None:
        return self._held.get(digest or "")

    def pin(self, digest: str | None) -> Held | None:
        """Count a hit, or return None if the caller must take its turn."""
        held = self.get(digest)
        if held is None or held in self._draining:
            return None
        held.pins += 1
        self._held[held.digest] = self._held.pop(held.digest)
        self.stats.hits += 1
        return held

    def unpin(self, held: Held) -> None:
        held.pins -= 1
        if not held.pins:
            self._unpinned.set()

    async def load(self, contents: Contents, replacing: Held | None = None) -> Held:
        """Return it pinned, once there is room. The caller has the turn."""
        if held := self.pin(contents.adapter.digest):
            return held
        size_bytes = contents.size_bytes
        check_size(size_bytes, self.budget_bytes)
        await self._make_room(size_bytes, keep=replacing)
        loading = asyncio.create_task(self._hand_over(contents))
        try:
            held = await asyncio.shield(loading)
            check_size(held.size_bytes, self.budget_bytes)
            if replacing:  # now the first to go
                self._held = {replacing.digest: replacing, **self._held}
            await self._make_room(0)
        except BaseException:
            # A runner's load cannot be called off, so see it through and undo it.
            with contextlib.suppress(Exception):
                await self.unload(await loading)
            raise
        self._held[held.digest] = held
        return held

    async def unload(self, held: Held) -> None:
        """The caller has the turn."""
        self._held.pop(held.digest, None)
        self.stats.size_bytes -= held.size_bytes
        unloading = asyncio.create_task(self._runner.unload_adapter(held.digest))
        try:
            await asyncio.shield(unloading)
        except TokenlineError as error:
            logger.warning("The runner could not unload an adapter: %s", error)
        except asyncio.CancelledError:
            await asyncio.wait([unloading])  # the next in turn may load the same digest
            raise

    async def _hand_over(self, contents: Contents) -> Held:
        loaded = await self._runner.load_adapter(contents.adapter)
        held = Held(
            digest=contents.adapter.digest,
            vocab_size=loaded.vocab_size,
            tokenizer_files=contents.tokenizer_files,
            tokenizer_digest=contents.tokenizer_digest,
            size_bytes=loaded.size_bytes + contents.tokenizer_bytes,
            pins=1,
        )
        self.stats.size_bytes += held.size_bytes
        self.stats.loads += 1
        return held

    async def _make_room(self, size_bytes: int, keep: Held | None = None) -> None:
        try:
            while (excess := self.stats.size_bytes + size_bytes - self.budget_bytes) > 0:
                others = [held for held in self._held.values() if held is not keep]
                if keep and not keep.pins and excess <= keep.size_bytes:
                    return  # its room is enough, and is taken once the load has succeeded
                if idle := next((held for held in others if not held.pins), None):
                    self.stats.evictions += 1
                    await self.unload(idle)
                    continue
                for held in [keep, *others] if keep else others:
                    if sum(draining.size_bytes for draining in self._draining) < excess:
                        self._draining.add(held)
                self._unpinned.clear()
                await self._unpinned.wait()
                self._draining.intersection_update(self._held.values())
        finally:
            self._draining.clear()
