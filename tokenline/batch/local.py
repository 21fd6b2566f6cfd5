"""Runs a batch in this process. Requests pass the service's own guards and routes, by ASGI."""

import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx

from tokenline.api.app import create_app
from tokenline.api.guards.gate import Guards
from tokenline.batch import BatchError
from tokenline.batch.input_file import LineRequest
from tokenline.batch.service import HttpReply
from tokenline.engine import Engine
from tokenline.errors import TokenlineError
from tokenline.llm import without_queue_limits
from tokenline.settings import Settings

# Whoever may start the model needs no key, though the environment may hold those of a server.
_NO_KEYS = {"api_key": None, "admin_key": None, "keys_file": None}
logger = logging.getLogger("tokenline")


class LocalService:
    """Sends a batch's requests to the routes of a started engine, with no socket between."""

    def __init__(self, engine: Engine) -> None:
        app = create_app()
        app.state.engine = self._engine = engine
        self._transport = httpx.ASGITransport(Guards(app, app))

    async def post(self, request: LineRequest) -> HttpReply:
        if not self._engine.status().alive:
            raise BatchError("the model has stopped working; the log above has the cause")
        sent = httpx.Request("POST", f"http://localhost{request.route}", content=request.body)
        try:
            reply = await self._transport.handle_async_request(sent)
        except Exception:  # a server would log it, answer 500 and go on
            logger.exception("A request to %s failed.", request.route)
            error = TokenlineError("the request failed; the log has the cause")
            reply = httpx.Response(error.status, json={"error": error.body()})
        return HttpReply(reply.status_code, reply.headers, await reply.aread())


@asynccontextmanager
async def load_model(settings: Settings) -> AsyncIterator[LocalService]:
    """Start an engine, or raise `StartupError`. Leaving the block stops it."""
    engine = Engine(without_queue_limits(settings).model_copy(update=_NO_KEYS))
    await engine.start()
    try:
        gc.freeze()  # or each full collection would stop all threads to walk torch and the model
        yield LocalService(engine)
    finally:
        await engine.stop()
