"""The sync and the async client.

They only move bytes. `StreamCall` decides what to send, and `StreamReader` checks what arrives.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import httpx
from pydantic import TypeAdapter, ValidationError

from tokenline.client import adapters
from tokenline.client.adapters import AdapterEntry, AdapterList, AdapterVersions
from tokenline.client.call import StreamCall
from tokenline.client.reader import BrokenStreamError, TransportError, http_error
from tokenline.client.types import Event, Fields, Prompt, Reply
from tokenline.client.upload import FolderTar, ProgressCallback
from tokenline.client.url import DEFAULT_ENDPOINT, base_url
from tokenline.errors import TokenlineError, first_line, shown

T = TypeVar("T")


class Client:
    """Generates text and manages adapters on a tokenline server.

    Threads may share it. Use it in a `with` block, or call `close`.

    `timeout` is in seconds of silence. `retries` is how often in a row a resumable stream may fail
    to connect or to bring a whole line.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 300,
        retries: int = 8,
    ) -> None:
        self._http = httpx.Client(**_httpx_options(endpoint, api_key, headers, timeout))
        self._retries = retries

    def generate(self, prompt: Prompt = None, **fields: Unpack[Fields]) -> Reply:
        """Return the whole reply to a prompt, or to `messages`."""
        return Reply.from_events(self.stream(prompt, **fields))

    def stream(
        self, prompt: Prompt = None, **fields: Unpack[Fields]
    ) -> Generator[Event, None, None]:
        """Yield the reply's events. The first `next` sends the request, and closing cancels it."""
        call = StreamCall(prompt, fields, self._retries)
        try:
            while True:
                failure = None
                try:
                    with (
                        _transport_errors(self._http),
                        self._http.stream(**call.next_request()) as reply,
                    ):
                        if not reply.is_success:
                            raise http_error(reply.status_code, reply.read())
                        for data in reply.iter_bytes():
                            yield from call.reader.feed(data)
                except TokenlineError as error:
                    failure = error
                if (seconds := call.seconds_until_retry(failure)) is None:
                    return
                time.sleep(seconds)
        finally:
            if (request := call.cancel_request()) and not self._http.is_closed:
                with suppress(TokenlineError):
                    self._send(**request)

    def list_adapters(self) -> list[AdapterEntry]:
        """The adapters that this key may use."""
        return _parse_reply(self._send("GET", "v1/adapters"), AdapterList).data

    def push_adapter(
        self,
        name: str,
        folder: str | PathLike[str],
        *,
        activate: bool = True,
        if_match: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> AdapterEntry:
        """Upload a folder as the next version. `progress` gets the bytes sent and their total."""
        tar = FolderTar(Path(folder), progress)
        request = adapters.upload(name, tar, activate, if_match)
        return _parse_reply(self._send(**request, content=tar.chunks()), AdapterEntry)

    def add_adapter(
        self,
        name: str,
        source: str | PathLike[str],
        *,
        activate: bool = True,
        if_match: str | None = None,
    ) -> AdapterEntry:
        """Have the server fetch the next version from a hub id, a URL or a folder of its own.

        This needs the admin key.
        """
        request = adapters.add(name, fspath(source), activate, if_match)
        return _parse_reply(self._send(**request), AdapterEntry)

    def adapter_versions(self, name: str) -> AdapterVersions:
        """A name's versions and their traffic."""
        return _parse_reply(self._send(**adapters.versions(name)), AdapterVersions)

    def set_adapter_traffic(
        self, name: str, shares: Mapping[int, float], *, if_match: str | None = None
    ) -> AdapterVersions:
        """Split a name's traffic. `shares` is percent by version, and adds up to 100."""
        request = adapters.traffic(name, shares, if_match)
        return _parse_reply(self._send(**request), AdapterVersions)

    def rollback_adapter(self, name: str, version: int | None = None) -> AdapterVersions:
        """Give all traffic to `version`, or else to the one that had all of it before."""
        request = adapters.rollback(name, self.adapter_versions(name), version)
        return _parse_reply(self._send(**request), AdapterVersions)

    def remove_adapter(self, name: str) -> None:
        """Remove a name and all its versions."""
        self._send(**adapters.remove(name))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: str, url: str, **options: Any) -> bytes:
        with _transport_errors(self._http):
            return _checked_content(self._http.request(method, url, **options))


class AsyncClient:
    """`Client` for asyncio. Use it in an `async with` block, or call `aclose`."""

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 300,
        retries: int = 8,
    ) -> None:
        self._http = httpx.AsyncClient(**_httpx_options(endpoint, api_key, headers, timeout))
        self._retries = retries

    async def generate(self, prompt: Prompt = None, **fields: Unpack[Fields]) -> Reply:
        """Return the whole reply to a prompt, or to `messages`."""
        return Reply.from_events([event async for event in self.stream(prompt, **fields)])

    async def stream(
        self, prompt: Prompt = None, **fields: Unpack[Fields]
    ) -> AsyncGenerator[Event, None]:
        """Yield the reply's events. The first `next` sends the request, and closing cancels it."""
        call = StreamCall(prompt, fields, self._retries)
        try:
            while True:
                failure = None
                try:
                    with _transport_errors(self._http):
                        async with self._http.stream(**call.next_request()) as reply:
                            if not reply.is_success:
                                raise http_error(reply.status_code, await reply.aread())
                            async for data in reply.aiter_bytes():
                                for event in call.reader.feed(data):
                                    yield event
                except TokenlineError as error:
                    failure = error
                if (seconds := call.seconds_until_retry(failure)) is None:
                    return
                await asyncio.sleep(seconds)
        finally:
            if (request := call.cancel_request()) and not self._http.is_closed:
                with suppress(TokenlineError):
                    await self._send(**request)

    async def list_adapters(self) -> list[AdapterEntry]:
        """The adapters that this key may use."""
        return _parse_reply(await self._send("GET", "v1/adapters"), AdapterList).data

    async def push_adapter(
        self,
        name: str,
        folder: str | PathLike[str],
        *,
        activate: bool = True,
        if_match: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> AdapterEntry:
        """Upload a folder as the next version. `progress` gets the bytes sent and their total."""
        tar = await asyncio.to_thread(FolderTar, Path(folder), progress)
        request = adapters.upload(name, tar, activate, if_match)
        return _parse_reply(await self._send(**request, content=tar.async_chunks()), AdapterEntry)

    async def add_adapter(
        self,
        name: str,
        source: str | PathLike[str],
        *,
        activate: bool = True,
        if_match: str | None = None,
    ) -> AdapterEntry:
        """Have the server fetch the next version from a hub id, a URL or a folder of its own.

        This needs the admin key.
        """
        request = adapters.add(name, fspath(source), activate, if_match)
        return _parse_reply(await self._send(**request), AdapterEntry)

    async def adapter_versions(self, name: str) -> AdapterVersions:
        """A name's versions and their traffic."""
        return _parse_reply(await self._send(**adapters.versions(name)), AdapterVersions)

    async def set_adapter_traffic(
        self, name: str, shares: Mapping[int, float], *, if_match: str | None = None
    ) -> AdapterVersions:
        """Split a name's traffic. `shares` is percent by version, and adds up to 100."""
        request = adapters.traffic(name, shares, if_match)
        return _parse_reply(await self._send(**request), AdapterVersions)

    async def rollback_adapter(self, name: str, version: int | None = None) -> AdapterVersions:
        """Give all traffic to `version`, or else to the one that had all of it before."""
        request = adapters.rollback(name, await self.adapter_versions(name), version)
        return _parse_reply(await self._send(**request), AdapterVersions)

    async def remove_adapter(self, name: str) -> None:
        """Remove a name and all its versions."""
        await self._send(**adapters.remove(name))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, method: str, url: str, **options: Any) -> bytes:
        with _transport_errors(self._http):
            return _checked_content(await self._http.request(method, url, **options))


def _httpx_options(
    endpoint: str, api_key: str | None, headers: Mapping[str, str] | None, timeout: float | None
) -> dict[str, Any]:
    sent = httpx.Headers(headers)
    if key := (api_key or "").strip():
        # A gateway may need Authorization for a key of its own.
        name, value = (
            ("X-API-Key", key) if "Authorization" in sent else ("Authorization", f"Bearer {key}")
        )
        sent[name] = value
    limits = httpx.Limits(max_connections=None)  # a stream holds its connection for long
    return {"base_url": base_url(endpoint), "headers": sent, "timeout": timeout, "limits": limits}


@contextmanager
def _transport_errors(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    """Raise httpx's network errors as `TransportError`."""
    try:
        yield
    except httpx.RequestError as error:
        server = http.base_url.netloc.decode()
        if isinstance(error, httpx.TimeoutException) and http.timeout.read is not None:
            raise TransportError(f"{server} was silent for {http.timeout.read:g} s") from error
        what = "cannot reach" if isinstance(error, httpx.ConnectError) else "lost the connection to"
        raise TransportError(f"{what} {server}: {first_line(error)}") from error


def _checked_content(reply: httpx.Response) -> bytes:
    if not reply.is_success:
        raise http_error(reply.status_code, reply.content)
    return reply.content


def _parse_reply(content: bytes, reply_type: type[T]) -> T:
    try:
        return TypeAdapter(reply_type).validate_json(content)
    except ValidationError:
        text = content[:100].decode(errors="replace")
        raise BrokenStreamError(f"the reply is not tokenline's: {shown(text)}") from None
