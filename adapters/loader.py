"""Takes turns at the cache, and frees the weights that no name leads to any more."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any

from tokenline.errors import AdapterError, shown

from .cache import Cache, Held
from .folder import Contents

CheckTokenizer = Callable[[str, Mapping[str, bytes]], Awaitable[object]]


class Loader:
    """What watched folders, versions and blends share on their way into the cache."""

    def __init__(
        self, cache: Cache, check_tokenizer: CheckTokenizer | None, is_named: Callable[[str], bool]
    ) -> None:
        self.cache = cache
        self._check_tokenizer = check_tokenizer
        self._is_named = is_named
        self._retired: set[str] = set()  # digests that lost a name
        self._tasks: set[asyncio.Task[None]] = set()

    async def in_turn(self, work: Coroutine[Any, Any, Held]) -> Held:
        """Run `work` under the cache lock. If the caller is cancelled, release what it pinned."""

        async def run() -> Held:
            async with self.cache.turn:
                return await work

        def abandon(task: asyncio.Task[Held]) -> None:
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

    async def load(self, contents: Contents, replacing: str | None = None) -> Held:
        """Return it pinned. The caller has the turn. `replacing` stays in memory if this fails."""
        if contents.tokenizer_files and self._check_tokenizer:
            await self._check_tokenizer(contents.tokenizer_digest, contents.tokenizer_files)
        return await self.cache.load(contents, replacing=self.cache.get(replacing))

    def unpin(self, held: Held) -> None:
        self.cache.unpin(held)
        if not held.pins and held.digest in self._retired:
            self.retire(held.digest)

    def retire(self, digest: str | None) -> None:
        """Free it soon, unless it is in use or a name leads to it."""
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
        async with self.cache.turn:
            held = self.cache.get(digest)
            if held and held.pins:
                return  # its last unpin comes back here
            self._retired.discard(digest)
            if held and not self._is_named(digest):
                await self.cache.unload(held)


@contextlib.contextmanager
def blamed_on(choice: object, param: str | None = "adapter") -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"adapter {shown(choice)}: {error}", param=param) from None
