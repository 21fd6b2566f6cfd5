"""Keeps every name's versions and traffic, in step with the store's log if there is a store."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tokenline.errors import StartupError, shown

from .releases import Change, Release, Version
from .store import AdapterStore, Snapshot, StoreError

POLL_SECONDS = 1.0
COMMIT_SECONDS = 20.0
SNAPSHOT_SECONDS = 3.0
SNAPSHOT_EVERY = 100  # changes
logger = logging.getLogger("tokenline")


class ReleaseLog:
    """Commits changes, and applies them in the order of the log, so that all replicas agree.

    `on_change(name, before)` is called after each change, with the versions that had traffic before
    it.
    """

    def __init__(
        self, store: AdapterStore | None, on_change: Callable[[str, list[Version]], None]
    ) -> None:
        self.is_store_up = True
        self._store = store
        self._on_change = on_change
        self._state = Snapshot()
        self._lock = asyncio.Lock()
        self._polling: asyncio.Task[None] | None = None
        self._poll_now = asyncio.Event()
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
        self._polling = asyncio.create_task(self._poll_forever())

    async def stop(self) -> None:
        if self._polling:
            self._polling.cancel()
            await asyncio.wait([self._polling])

    def get(self, name: str) -> Release:
        return self._state.releases.get(name) or Release()

    def releases(self) -> dict[str, Release]:
        return {name: found for name, found in self._state.releases.items() if found.versions}

    def check_store_is_up(self) -> None:
        """Raise `StoreError` at once while the store is down, to spare the caller a timeout."""
        if not self.is_store_up:
            raise StoreError

    async def refresh(self) -> None:
        """Poll now for the changes of other replicas, and wait up to `POLL_SECONDS` for them."""
        if self._polling and self.is_store_up:
            self._poll_now.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next_poll.wait(), POLL_SECONDS)

    async def commit(self, name: str, decide: Callable[[Release], Change | None]) -> None:
        """Append the change that `decide` returns for the name's latest state, if it returns one.

        If another replica appends first, `decide` is called again with the new state.
        """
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

    async def _poll_forever(self) -> None:
        num_in_snapshot = self._state.num_changes // SNAPSHOT_EVERY * SNAPSHOT_EVERY
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._poll_now.wait()
            self._poll_now.clear()
            this_poll, self._next_poll = self._next_poll, asyncio.Event()
            await self._poll()
            this_poll.set()
            if self._store and self._state.num_changes >= num_in_snapshot + SNAPSHOT_EVERY:
                num_in_snapshot = self._state.num_changes
                # A snapshot only shortens the next start, so a read-only replica does without.
                with contextlib.suppress(StoreError, TimeoutError):
                    await asyncio.wait_for(
                        self._store.write_snapshot(self._state), SNAPSHOT_SECONDS
                    )

    async def _poll(self) -> None:
        try:
            async with self._lock:
                await self._catch_up()
        except Exception as error:  # a replica that stopped polling would be stale for good
            if self.is_store_up:
                cause = error.detail if isinstance(error, StoreError) else repr(error)
                logger.warning("The adapter store is down; loaded adapters go on: %s", cause)
            self.is_store_up = False

    async def _catch_up(self) -> None:
        """Apply the entries that other replicas have appended. The caller holds the lock."""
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
