"""The gate in front of every route, BentoML's own too.

It checks the origin, the key and the body, hands the body on as JSON whatever its content type
was, and cancels the route when the client hangs up.
"""

import asyncio
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenline.api.errors import METRICS, error_response
from tokenline.api.guards.access import check_key, check_origin, is_listed_origin
from tokenline.api.guards.body import FIELDS, parse_json, read_body
from tokenline.engine import Engine
from tokenline.errors import TokenlineError


class Guards:
    """`engine` is asked for on the first request, as middleware is built before it exists."""

    def __init__(self, app: ASGIApp, engine: Callable[[], Engine]) -> None:
        self._app = app
        self._engine = engine
        self._guard_with_cors = CORSMiddleware(  # only listed origins are sent through it
            self._guard,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        is_listed = is_listed_origin(Headers(scope=scope), self._engine().settings)
        return await (self._guard_with_cors if is_listed else self._guard)(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = self._engine()
        scope[METRICS] = engine.metrics
        request = Request(scope, receive)
        try:
            check_origin(request.headers, engine.settings)
            check_key(request.method, scope["path"], request.headers, engine.settings)
            body = await read_body(request, engine.settings)
            scope[FIELDS] = parse_json(body, engine.settings)
        except ClientDisconnect:
            return None
        except TokenlineError as error:
            return await error_response(scope, error)(scope, receive, send)
        headers = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*headers, (b"content-type", b"application/json")]
        return await self._run_until_hangup(scope, body, receive, send)

    async def _run_until_hangup(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        finished = False

        async def send_and_watch(message: Message) -> None:
            nonlocal finished
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        route = asyncio.ensure_future(self._app(scope, unread.get, send_and_watch))
        # The body has been read, so the next message is the disconnect.
        hangup = asyncio.ensure_future(receive())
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
