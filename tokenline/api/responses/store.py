"""The stored responses: in memory, bounded in bytes and in time, and private to their callers."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenline.api.replay import ReplayableStream
from tokenline.api.responses.writer import ResponseWriter
from tokenline.callers import Caller
from tokenline.settings import Settings

# What Python takes for the objects around the JSON.
_BYTES_PER_RESPONSE = 2048
_BYTES_PER_PIECE = 160  # an item or an event
MAX_EVENTS_SHARE = 1 / 4  # of the store, for one response


@dataclass(kw_only=True, eq=False)
class StoredResponse:
    """A response that runs or has ended. All of it is kept as JSON, so that its size is known."""

    id: str
    caller_id: str
    adapter_digest: str | None
    # By id and in order: the whole chat that was its input and, once it has ended, its output.
    items: Mapping[str, bytes]
    num_input_items: int
    state: ResponseWriter | bytes  # the writer while it runs, and then the response
    events: ReplayableStream | None = None
    on_removal: Callable[[], object] | None = None  # stops work whose result nobody could read
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    items_bytes: int
    body_bytes: int  # of its request, which lives on for as long as it runs
    counted_bytes: int = 0
    expiry: asyncio.TimerHandle | None = None

    @property
    def state_bytes(self) -> int:
        """What a response writes is counted when it has ended."""
        return len(self.state) if isinstance(self.state, bytes) else self.body_bytes

    @property
    def events_bytes(self) -> int:
        if not (self.events and isinstance(self.state, bytes)):
            return 0
        last_event_bytes = len(self.state)  # it is sent only after the response is stored
        return self.events.size_bytes + _BYTES_PER_PIECE * self.events.num_chunks + last_event_bytes

    @property
    def size_bytes(self) -> int:
        size = _BYTES_PER_RESPONSE + self.items_bytes + _BYTES_PER_PIECE * len(self.items)
        return size + self.events_bytes + self.state_bytes


class ResponseStore:
    """Keeps responses, so that their callers can read and continue them.

    When it is full, the caller who holds the most loses its oldest response. So a flood from one
    tenant does not push out the chats of the others.
    """

    def __init__(self) -> None:
        self._responses: dict[str, dict[str, StoredResponse]] = {}  # by caller, oldest first
        self._sizes: Counter[str] = Counter()  # by caller

    @property
    def size_bytes(self) -> int:
        return self._sizes.total()

    def get(self, response_id: str, caller: Caller) -> StoredResponse | None:
        return self._responses.get(caller.id, {}).get(response_id)

    def add(self, response: StoredResponse, settings: Settings) -> bool:
        """Store a response that has begun. False if there is no room for it."""
        self._responses.setdefault(response.caller_id, {})[response.id] = response
        return self._make_room(response, settings)

    def end(self, response: StoredResponse, settings: Settings) -> bool:
        """Count a response that has ended, and start its time. False if it is not kept."""
        if not self._holds(response):
            return False
        limit = settings.response_store_bytes
        if response.events_bytes > limit * MAX_EVENTS_SHARE or response.size_bytes > limit:
            response.events = None
        loop = asyncio.get_running_loop()
        response.expiry = loop.call_later(settings.response_store_seconds, self.remove, response)
        return self._make_room(response, settings)

    def remove(self, response: StoredResponse) -> None:
        if not self._holds(response):
            return
        caller_id = response.caller_id
        del self._responses[caller_id][response.id]
        self._sizes[caller_id] -= response.counted_bytes
        if not self._responses[caller_id]:
            del self._responses[caller_id], self._sizes[caller_id]
        if response.expiry:
            response.expiry.cancel()
        if response.on_removal:
            response.on_removal()

    def _holds(self, response: StoredResponse) -> bool:
        return response.id in self._responses.get(response.caller_id, {})

    def _make_room(self, response: StoredResponse, settings: Settings) -> bool:
        self._sizes[response.caller_id] += response.size_bytes - response.counted_bytes
        response.counted_bytes = response.size_bytes
        if response.size_bytes > settings.response_store_bytes:
            self.remove(response)
        while self.size_bytes > settings.response_store_bytes:
            [(caller_id, _)] = self._sizes.most_common(1)
            held = self._responses[caller_id].values()
            # If all of them still run, the newest has done the least work.
            self.remove(next((r for r in held if r.expiry), next(reversed(held))))
        return self._holds(response)
