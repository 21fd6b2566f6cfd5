"""Every name's versions and traffic, kept in step with the store's log if there is a store."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tokenline.errors import StartupError, shown

from .releases import Change, Release, Version
from .store import Snapshot, Store, StoreError

POLL_SECONDS = 1.0
COMMIT_SECONDS = 20.0
SNAPSHOT_EVERY = 100  # changes
logger = logging.getLogger("tokenline")


class Ledger:
    """Applies changes in the order of the log, so all replicas come to the same state.

    `on_change(name, before)` follows each change, with the versions that had traffic before it.
    """

    def __init__(
        self, store: Store | None, on_change: Callable[[str, list[Version]], None]
    ) -> None:
        self.is_store_up = True
        self._store = store
        self._on_change = on_change
        self._state = Snapshot()
        self._lock = asyncio.Lock()
        self._following: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._next_poll = asyncio.Event()  # set when a poll that has not yet begun has ended

    async def start(self) -> None:
        if self._store is None:
            return
        try:
            self._state = await self._store.open()
            while change := await self._store.read_change(self._state.num_changes + 1):
                self._record(change)
        except StoreError as error:
            raise StartupError(f"TOKENLINE_ADAPTER_STORE: {error.detail}") from None
        self._following = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    def get(self, name: str) -> Release:
        return self._state.releases.get(name) or Release()

    def releases(self) -> dict[str, Release]:
        return {name: found for name, found in self._state.releases.items() if found.versions}

    def check_store_is_up(self) -> None:
        """Refuse at once what would only wait for a timeout. The cause is in the log already."""
        if not self.is_store_up:
            raise StoreError

    async def refresh(self) -> None:
        """Learn what other replicas have acknowledged, if the store answers soon."""
        if self._following and self.is_store_up:
            self._hurry.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next_poll.wait(), POLL_SECONDS)

    async def commit(self, name: str, decide: Callable[[Release], Change | None]) -> None:
        """`decide` gets the name's latest state, again after each race that is lost."""
        try:
            async with asyncio.timeout(COMMIT_SECONDS), self._lock:
                while True:
                    await self._catch_up()
                    if (change := decide(self.get(name))) is None:
                        return
                    number = self._state.num_changes + 1
                    if self._store is None or await self._store.append(number, change):
                        self._apply(change)
                        return
        except TimeoutError:
            raise StoreError(f"a change took more than {COMMIT_SECONDS:g} s") from None

    async def _follow(self) -> None:
        num_in_snapshot = self._state.num_changes // SNAPSHOT_EVERY * SNAPSHOT_EVERY
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._hurry.wait()
            self._hurry.clear()
            this_poll, self._next_poll = self._next_poll, asyncio.Event()
            await self._poll()
            this_poll.set()
            if self._store and self._state.num_changes >= num_in_snapshot + SNAPSHOT_EVERY:
                num_in_snapshot = self._state.num_changes
                # A snapshot only shortens the next start, so a read-only replica does without.
                with contextlib.suppress(StoreError, TimeoutError):
                    await asyncio.wait_for(self._store.write_snapshot(self._state), 3)

    async def _poll(self) -> None:
        try:
            async with self._lock:
                await self._catch_up()
        except Exception as error:  # a replica that stopped following would be stale for good
            if self.is_store_up:
                cause = error.detail if isinstance(error, StoreError) else repr(error)
                logger.warning("The adapter store is down; loaded adapters go on: %s", cause)
            self.is_store_up = False

    async def _catch_up(self) -> None:
        """The caller has the lock."""
        if self._store is None:
            return
        while change := await self._store.read_change(self._state.num_changes + 1):
            self._apply(change)
        if not self.is_store_up:
            logger.info("The adapter store is up again.")
        self.is_store_up = True

    def _apply(self, change: Change) -> None:
        before = self.get(change.name).live
        self._record(change)
        version, traffic = change.version, self.get(change.name).traffic
        logger.info(
            "change=%d %s adapter=%s%s traffic=%s by=%s",
            self._state.num_changes,
            change.kind,
            shown(change.name, 140),
            f" version={version.number} digest={version.digest}" if version else "",
            ",".join(f"{number}:{percent:g}" for number, percent in traffic.items()) or None,
            shown(change.by),
        )
        self._on_change(change.name, before)

    def _record(self, change: Change) -> None:
        self._state.releases.setdefault(change.name, Release()).apply(change)
        self._state.num_changes += 1
