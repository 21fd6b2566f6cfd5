"""Runs a batch on a server. It uses aiohttp, as httpx's pool slows down with many connections."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from tokenline.batch import BatchError
from tokenline.batch.input_file import LineRequest
from tokenline.batch.service import HttpReply
from tokenline.client.call import GATEWAY_STATUSES
from tokenline.client.reader import TransportError, http_error
from tokenline.errors import first_line

CONNECT_SECONDS = 30


class RemoteService:
    """Sends a batch's requests to a server."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: str) -> None:
        self._session = session
        self._endpoint = endpoint
        self._name = urlsplit(endpoint).netloc.rpartition("@")[2]  # with no password

    async def post(self, request: LineRequest) -> HttpReply:
        headers = {"Content-Type": "application/json"}
        return await self._send("POST", request.route, data=request.body, headers=headers)

    async def check(self) -> None:
        """Find a wrong address or key at once. A server that is busy or starting passes."""
        try:
            timeout = aiohttp.ClientTimeout(total=CONNECT_SECONDS)
            reply = await self._send("GET", "/v1/models", timeout=timeout)
        except TransportError as error:
            raise BatchError(error.message) from None
        if reply.status not in (200, 429, *GATEWAY_STATUSES):
            reason = http_error(reply.status, reply.content).message
            raise BatchError(f"{self._name} refused to list its models: {reason}")

    async def _send(self, method: str, route: str, **options: Any) -> HttpReply:
        url = self._endpoint + route
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as got:
                return HttpReply(got.status, got.headers, await got.read())
        except TimeoutError:
            raise TransportError(f"{self._name} did not answer in time") from None
        except aiohttp.ClientConnectorError as error:
            raise TransportError(f"cannot reach {self._name}: {error.strerror}") from None
        except aiohttp.ClientError as error:
            message = f"lost the connection to {self._name}: {first_line(error)}"
            raise TransportError(message) from None


@asynccontextmanager
async def connect(
    endpoint: str, api_key: str | None, timeout_seconds: float
) -> AsyncIterator[RemoteService]:
    """Check that the server is there and takes the key, or raise `BatchError`."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        # A gateway's name and password in the URL take the Authorization header.
        headers=_key_header(api_key, has_basic_auth="@" in urlsplit(endpoint).netloc),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=timeout_seconds),
    ) as session:
        service = RemoteService(session, endpoint)
        await service.check()
        yield service


def _key_header(api_key: str | None, *, has_basic_auth: bool) -> dict[str, str]:
    if not api_key:
        return {}
    return {"X-API-Key": api_key} if has_basic_auth else {"Authorization": f"Bearer {api_key}"}
