"""Reads bodies, within the limit for one and the budget for all."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import Message, Receive

from tokenline.api.guards.image_data import body_too_large, max_body_bytes
from tokenline.errors import BadRequestError, OverloadedError
from tokenline.settings import Settings

TAR = "application/x-tar"
READ_SECONDS = 120.0
SMALL_BODY_BYTES = 64 << 10
LARGE_BODIES_SHARE = 0.75  # of the budget; the rest is kept for small ones


@dataclass(eq=False)
class Upload:
    """One request's body, and its part of the budget."""

    content: bytearray = field(default_factory=bytearray)
    size_bytes: int = 0
    is_dropped: bool = False


class Inbox:
    """The body as a route receives it: an empty object, or an archive chunk by chunk."""

    def __init__(self, *, is_archive: bool) -> None:
        self.is_archive = is_archive
        self._messages: asyncio.Queue[Message] = asyncio.Queue(1)
        if not is_archive:
            self._messages.put_nowait({"type": "http.request", "body": b"{}"})

    async def receive(self) -> Message:
        return await self._messages.get()

    async def fill_until_hangup(self, receive: Receive) -> None:
        """Pass an archive's chunks on, and return when the client hangs up.

        An archive is read only as fast as the route takes it.
        """
        while (message := await receive())["type"] != "http.disconnect":
            if self.is_archive:
                await self._messages.put(message)


class BodyReader:
    """Reads each request's body, and holds all open bodies to one budget of bytes.

    A body counts from its first byte until its reply ends, as what was made of it lives on.
    When the budget is full, the largest unfinished upload is dropped. So uploads that stall
    cannot keep a smaller one out.
    """

    def __init__(self, settings: Settings, reads_images: Callable[[], bool]) -> None:
        self._settings = settings
        self._reads_images = reads_images  # known only once the model has loaded
        self._held_bytes = 0
        self._unfinished: dict[Upload, asyncio.Timeout] = {}

    @property
    def _max_bytes(self) -> int:
        return max_body_bytes(self._settings, reads_images=self._reads_images())

    @property
    def _budget_bytes(self) -> int:
        return max(self._settings.max_total_body_bytes, 2 * self._max_bytes)

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            self._release(upload)

    async def read(self, request: Request, upload: Upload) -> None:
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        try:
            async with asyncio.timeout(READ_SECONDS) as self._unfinished[upload]:
                async for chunk in request.stream():
                    if upload.is_dropped:
                        break
                    self._add(upload, chunk)
        except TimeoutError:
            if not upload.is_dropped:
                message = f"the body did not arrive within {READ_SECONDS:g} s"
                raise BadRequestError(message, code="body_timeout") from None
        finally:
            self._unfinished.pop(upload, None)
        if upload.is_dropped:
            raise OverloadedError(
                f"the bodies of open requests fill their budget of {self._budget_bytes} bytes "
                "(TOKENLINE_MAX_TOTAL_BODY_BYTES)",
                code="bodies_full",
            )

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise body_too_large(self._settings, reads_images=self._reads_images())

    def _add(self, upload: Upload, chunk: bytes) -> None:
        self._check_size(upload.size_bytes + len(chunk))
        upload.content += chunk
        upload.size_bytes += len(chunk)
        self._held_bytes += len(chunk)
        share = 1 if upload.size_bytes <= SMALL_BODY_BYTES else LARGE_BODIES_SHARE
        while chunk and self._held_bytes > share * self._budget_bytes and not upload.is_dropped:
            self._drop(max(self._unfinished, key=lambda other: other.size_bytes))

    def _drop(self, upload: Upload) -> None:
        upload.is_dropped = True
        self._release(upload)
        deadline = self._unfinished.pop(upload)
        if not deadline.expired():
            deadline.reschedule(0)  # wakes its reader

    def _release(self, upload: Upload) -> None:
        self._held_bytes -= upload.size_bytes
        upload.content, upload.size_bytes = bytearray(), 0
