"""The gate in front of every route, BentoML's own too."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenline.api import ignored
from tokenline.api.errors import METRICS, error_response
from tokenline.api.exchange import EXCHANGE, Exchange
from tokenline.api.guards.access import PROBES, check_key, check_origin, is_listed_origin, is_open
from tokenline.api.guards.body import TAR, BodyReader, Inbox, Upload
from tokenline.api.guards.image_data import check_size_without_images
from tokenline.api.guards.parsing import parse_json
from tokenline.callers import CURRENT_CALLER, Caller
from tokenline.engine import Engine
from tokenline.engine.offload import MEDIUM_BYTES, offload_unless_tiny
from tokenline.errors import TokenlineError, TooLargeError

DIGEST_HEADER = "X-Adapter-Digest"
_REPLACED_HEADERS = (b"content-type", b"content-length", b"transfer-encoding")


class Guards:
    """Checks the origin, the key and the body, and cancels a route whose client hangs up.

    A body is read only for a route that `api` documents with one, and as JSON whatever its content
    type. The route finds it in its `Exchange`; to the frameworks between, it is an empty object.
    Only a tar archive, sent to a route that documents one, is left for the route to read.
    """

    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self._app = app
        self._api = api
        self._ignored_log = ignored.IgnoredLog()
        self._parsing_large = asyncio.Lock()
        self._guard_with_cors = CORSMiddleware(  # only listed origins are sent through it
            self._guard,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "ETag", DIGEST_HEADER, ignored.HEADER],
        )
        self._json_routes = _routes_with_body(api, takes_archive=False)
        self._archive_routes = _routes_with_body(api, takes_archive=True)

    # Middleware is built before the engine exists.
    @functools.cached_property
    def _engine(self) -> Engine:
        engine: Engine = self._api.state.engine
        return engine

    @functools.cached_property
    def _bodies(self) -> BodyReader:
        return BodyReader(self._engine.settings, lambda: self._engine.reads_images)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_listed = is_listed_origin(Headers(scope=scope), self._engine.settings)
        return await (self._guard_with_cors if is_listed else self._guard)(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[METRICS] = self._engine.metrics
        request, path = Request(scope, receive), scope["path"]
        takes_json, takes_archive = self._bodies_taken(scope)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        inbox = Inbox(is_archive=takes_archive and media_type == TAR)
        with self._bodies.upload() as upload:
            try:
                check_origin(request.headers, self._engine.settings)
                caller = await self._check_key(request)
                if takes_json and not inbox.is_archive:
                    await self._bodies.read(request, upload)
            except ClientDisconnect:
                return
            except TokenlineError as error:
                await self._refuse(error, scope, receive, send)
                return
            run = functools.partial(self._run_route, scope, caller, upload, inbox)
            await (
                run(send) if is_open(path) else self._run_until_hangup(run, inbox, receive, send)
            )

    def _bodies_taken(self, scope: Scope) -> tuple[bool, bool]:
        """Whether the route takes JSON, and whether it also takes a tar archive."""
        route = f"{scope['method']} {scope['path']}"
        if self._json_routes.fullmatch(route):
            return True, False
        takes_either = bool(self._archive_routes.fullmatch(route))
        return takes_either, takes_either

    async def _refuse(
        self, error: TokenlineError, scope: Scope, receive: Receive, send: Send
    ) -> None:
        _, takes_archive = self._bodies_taken(scope)
        if takes_archive and error.code in ("invalid_json", TooLargeError.code):
            error.message += f"; to upload a tar, send Content-Type: {TAR}"
        await error_response(scope, error)(scope, receive, send)

    async def _check_key(self, request: Request) -> Caller:
        engine, path = self._engine, request.scope["path"]
        if engine.keys and path not in PROBES:  # which must not wait for a disk
            await engine.keys.refresh()
        return check_key(request.method, path, request.headers, engine.settings, engine.keys)

    async def _run_until_hangup(
        self, run: Callable[[Send], Awaitable[None]], inbox: Inbox, receive: Receive, send: Send
    ) -> None:
        finished = False

        async def send_and_watch(message: Message) -> None:
            nonlocal finished
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        route = asyncio.ensure_future(run(send_and_watch))
        hangup = asyncio.ensure_future(inbox.fill_until_hangup(receive))
        try:
            await asyncio.wait([route, hangup], return_when=asyncio.FIRST_COMPLETED)
            if not finished:  # a disconnect is also reported once the reply is whole
                route.cancel()
            await asyncio.wait([route])
        finally:
            hangup.cancel()
            route.cancel()
        if not route.cancelled():
            route.result()

    async def _run_route(
        self, scope: Scope, caller: Caller, upload: Upload, inbox: Inbox, send: Send
    ) -> None:
        replaced = (b"content-type",) if inbox.is_archive else _REPLACED_HEADERS
        headers = [header for header in scope["headers"] if header[0] not in replaced]
        media_type = TAR if inbox.is_archive else "application/json"
        scope["headers"] = [*headers, (b"content-type", media_type.encode())]
        try:
            exchange = Exchange(self._engine, await self._parse(upload), upload.size_bytes, caller)
        except TokenlineError as error:
            await self._refuse(error, scope, inbox.receive, send)
            return

        held_back: list[Message] = []

        async def send_with_headers(message: Message) -> None:
            """BentoML starts a stream's reply before it has asked for the first event."""
            if message["type"] == "http.response.start":
                held_back.append(message)
                return
            if held_back:
                start = held_back.pop()
                await send(
                    {**start, "headers": [*start.get("headers", ()), *self._headers(exchange)]}
                )
            await send(message)

        scope[EXCHANGE] = exchange
        token = CURRENT_CALLER.set(caller)
        try:
            await self._app(scope, inbox.receive, send_with_headers)
        finally:
            CURRENT_CALLER.reset(token)
            exchange.close()

    def _headers(self, exchange: Exchange) -> list[tuple[bytes, bytes]]:
        self._ignored_log.note(exchange.ignored)
        lists = {ignored.HEADER: exchange.ignored, DIGEST_HEADER: exchange.adapter_digests}
        return [
            (name.lower().encode(), ", ".join(items).encode())
            for name, items in lists.items()
            if items
        ]

    async def _parse(self, upload: Upload) -> dict[str, Any]:
        def parse() -> dict[str, Any]:
            content, upload.content = upload.content, bytearray()
            check_size_without_images(content, self._engine.settings)
            return parse_json(content, self._engine.settings)

        if upload.size_bytes <= MEDIUM_BYTES:
            return await offload_unless_tiny(upload.size_bytes, parse)
        # A body swells as it is parsed. In turns, earlier ones move on before the next one swells.
        async with self._parsing_large:
            return await offload_unless_tiny(upload.size_bytes, parse)


def _routes_with_body(api: FastAPI, *, takes_archive: bool) -> re.Pattern[str]:
    """Matches `METHOD /path`."""
    routes = (
        f"{method.upper()} {re.sub(r'{[a-z_]+}', '.*', path)}"
        for path, operations in api.openapi()["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
        and (TAR in operation["requestBody"]["content"]) == takes_archive
    )
    return re.compile("|".join(routes), re.DOTALL)
