"""Turns the image URLs in a request's messages into images that the runner has prepared.

A user's image that cannot be used gets the request refused. One in a tool's result is replaced by
a note to the model: an agent did not choose that image, and sends it again with every later turn,
so a refusal would end its session.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from tokenline.callers import Caller
from tokenline.contract import Image, ModelInfo, PreparedImage, Runner
from tokenline.engine.offload import offload
from tokenline.errors import BadRequestError, ContextLengthError, OverloadedError, UnsupportedError
from tokenline.images import files, urls
from tokenline.request import LEFT_OUT_NOTE, ImageUrl, Request, joined_content, parts_of
from tokenline.settings import Settings


class LoadedRequest(NamedTuple):
    """A request with no `ImageUrl` left in it, and the fields of the images that became notes."""

    request: Request
    left_out: Sequence[str] = ()


@dataclass
class _Progress:
    """What is known of one request's images while they are loaded."""

    required: list[ImageUrl]  # those that are not in a tool's result
    fetch_deadline: float  # in the event loop's time
    total_bytes: int = 0
    fetched_bytes: int = 0


class ImageLoader:
    """Reads, checks and prepares the images of all requests, within the limits of the settings."""

    def __init__(self, runner: Runner, info: ModelInfo, settings: Settings) -> None:
        self._runner = runner
        self._info = info
        self._settings = settings
        self._fetched_bytes = 0  # of all open requests, which no count of bodies includes
        self._tenant_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def load(
        self, request: Request, *, must_fit: bool = True
    ) -> AsyncIterator[LoadedRequest]:
        """Load a request's images. The files that were fetched count as held until the exit.

        With `must_fit`, the work stops as soon as the images alone overflow the context.
        """
        parts = parts_of(request.messages, ImageUrl)
        if not parts:
            yield LoadedRequest(request)
            return
        required = parts_of((m for m in request.messages or () if m["role"] != "tool"), ImageUrl)
        progress = _Progress(required, asyncio.get_running_loop().time() + urls.FETCH_SECONDS)
        try:
            images = {}
            for part in self._chosen(parts, required):  # all headers, before any pixel is decoded
                with self._refusing_or_skipping(part, progress):
                    images[part] = await self._read(part, progress)
            prepared = await self._prepare(images, request, progress, must_fit=must_fit)
            left_out = [part.param for part in parts if part not in prepared]
            loaded = await offload(request.size_bytes, lambda: _with_images(request, prepared))
            yield LoadedRequest(loaded, left_out)
        finally:
            self._fetched_bytes -= progress.fetched_bytes

    def _chosen(self, parts: Sequence[ImageUrl], required: Sequence[ImageUrl]) -> list[ImageUrl]:
        """Return the images to read: all the required ones, and the latest others that fit."""
        if (reason := self._info.why_no_images) is not None:
            if required:
                param = required[0].param.rpartition(".")[0]  # the part, and not only its URL
                message = f"{param}: images are not supported, as {reason}"
                raise UnsupportedError(message, param=param)
            return []
        self._settings.check("max_images", len(required), "the number of images", "messages")
        optional = [part for part in parts if part not in required]
        surplus = set(optional[: max(len(parts) - self._settings.max_images, 0)])
        return [part for part in parts if part not in surplus]

    @contextlib.contextmanager
    def _refusing_or_skipping(self, part: ImageUrl, progress: _Progress) -> Iterator[None]:
        """Name the image's field in its error, or drop the error if the image is optional."""
        try:
            yield
        except BadRequestError as error:
            if part in progress.required or progress.total_bytes > self._settings.max_image_bytes:
                message = f"{part.param}: {error.message}"
                raise BadRequestError(message, param=part.param, code=error.code) from None

    async def _read(self, part: ImageUrl, progress: _Progress) -> Image:
        if not part.url:
            raise UnsupportedError("the image needs a URL or base64; file ids are not supported")
        if urls.is_data_url(part.url):
            file = await offload(len(part.url), lambda: urls.read_data_url(part.url))
            self._count(progress, len(file))
        else:
            file = await urls.fetch(
                part.url,
                self._settings.image_hosts,
                deadline=progress.fetch_deadline,
                on_chunk=lambda num_bytes: self._count_fetched(progress, num_bytes),
            )
        return await offload(len(file), lambda: files.checked_image(file, self._settings))

    def _count(self, progress: _Progress, num_bytes: int) -> None:
        progress.total_bytes += num_bytes
        what = "the size in bytes of the request's images up to here"
        self._settings.check("max_image_bytes", progress.total_bytes, what)

    def _count_fetched(self, progress: _Progress, num_bytes: int) -> None:
        self._count(progress, num_bytes)
        progress.fetched_bytes += num_bytes
        self._fetched_bytes += num_bytes
        budget = max(self._settings.max_total_body_bytes, self._settings.max_image_bytes)
        if self._fetched_bytes > budget:
            raise OverloadedError(
                f"the images fetched for open requests fill their budget of {budget} bytes "
                "(TOKENLINE_MAX_TOTAL_BODY_BYTES)",
                code="bodies_full",
            )

    async def _prepare(
        self,
        images: Mapping[ImageUrl, Image],
        request: Request,
        progress: _Progress,
        *,
        must_fit: bool,
    ) -> dict[ImageUrl, PreparedImage]:
        context = self._info.context_length
        must_fit = must_fit and request.truncate_prompt_tokens is None
        prepared: dict[ImageUrl, PreparedImage] = {}
        for part, image in images.items():
            num_tokens = sum(earlier.num_tokens for earlier in prepared.values())
            if must_fit and num_tokens > context:
                message = (
                    f"this model's maximum context length is {context} tokens, but the first "
                    f"{len(prepared)} of the prompt's {len(images)} images take {num_tokens}"
                )
                raise ContextLengthError(
                    message, param="messages", prompt_tokens=num_tokens, context=context
                )
            async with self._lock_of(request.caller):
                with self._refusing_or_skipping(part, progress):
                    prepared[part] = await self._runner.prepare_image(image, request.cache_key_salt)
        return prepared

    def _lock_of(self, caller: Caller) -> contextlib.AbstractAsyncContextManager[None]:
        """A tenant has one image at a time in the runner's queue, so tenants take turns there."""
        if caller.tenant is None:
            return contextlib.nullcontext()
        return self._tenant_locks.setdefault(caller.id, asyncio.Lock())


def _with_images(request: Request, prepared: Mapping[ImageUrl, PreparedImage]) -> Request:
    messages = []
    for message in request.messages or ():
        if isinstance(content := message.get("content"), list):
            parts = (
                prepared.get(part, LEFT_OUT_NOTE) if isinstance(part, ImageUrl) else part
                for part in content
            )
            message = {**message, "content": joined_content(parts)}
        messages.append(message)
    return replace(request, messages=messages)
