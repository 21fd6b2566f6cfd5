"""Native streams that a client may come back to.

When a stream has had no reader for the grace time, its work is cancelled and its lines are dropped.
"""

import asyncio
import json
from contextlib import aclosing
from typing import NamedTuple

from tokenline.api.replay import ReplayableStream
from tokenline.api.streaming import Chunks
from tokenline.callers import Caller
from tokenline.errors import GoneError, NotFoundError, TokenlineError
from tokenline.settings import Settings


class Resumable(NamedTuple):
    """A kept stream, and what the header of a reply that resumes it has to say."""

    lines: ReplayableStream
    adapter_digest: str | None


class ResumableStreams:
    """The kept streams, each of which exists only for the caller who began it."""

    def __init__(self) -> None:
        self._streams: dict[tuple[str, str], Resumable] = {}  # by caller and stream id

    def has(self, stream_id: str, caller: Caller) -> bool:
        return (caller.id, stream_id) in self._streams

    async def open(self, lines: Chunks, caller: Caller, settings: Settings) -> Chunks:
        """Keep `lines`, whose first is the start event, and read them from the beginning."""
        first = await anext(lines)
        start = json.loads(first)
        key = caller.id, start["id"]
        expiry: asyncio.TimerHandle | None = None

        def expire_when_unread(num_readers: int) -> None:
            nonlocal expiry
            if expiry:
                expiry.cancel()
            if not num_readers:
                expiry = asyncio.get_running_loop().call_later(
                    settings.resume_seconds, lambda: self._streams.pop(key).lines.close()
                )

        stream = ReplayableStream(
            first, lines, max_bytes=settings.resume_buffer_bytes, on_readers=expire_when_unread
        )
        self._streams[key] = Resumable(stream, start.get("adapter_digest"))
        async with aclosing(stream.read()) as kept:
            async for line in kept:
                yield line

    def find(self, stream_id: str, caller: Caller) -> Resumable:
        if not self.has(stream_id, caller):
            raise no_stream("no such resumable stream is kept (TOKENLINE_RESUME_SECONDS)", caller)
        return self._streams[caller.id, stream_id]


def no_stream(message: str, caller: Caller) -> TokenlineError:
    """Make the error for a stream that the caller cannot reach.

    A tenant gets 404 for another's stream. So it does for one that is gone, or it could tell.
    """
    return NotFoundError(message, code=GoneError.code) if caller.tenant else GoneError(message)
