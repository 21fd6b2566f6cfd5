"""Reads a request's body within the limits, and parses it once, for whichever route takes it."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from tokenline.errors import BadRequestError, TooLargeError
from tokenline.settings import Settings

READ_SECONDS = 120.0
FIELDS = "tokenline.fields"  # the key of the parsed body in a request's scope


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope[FIELDS]


class ParsedRoute(APIRoute):
    """Takes its body as the guards parsed it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_parsed(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


async def read_body(request: Request, settings: Settings) -> bytes:
    """The body in UTF-8 with no BOM. A blank one is an empty object."""
    limit = settings.max_body_bytes
    too_large = f"the body is over the limit of {limit} bytes (TOKENLINE_MAX_BODY_BYTES)"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise TooLargeError(too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise TooLargeError(too_large)
    except TimeoutError:
        message = f"the body did not arrive within {READ_SECONDS:g} s"
        raise BadRequestError(message, code="body_timeout") from None
    if not body or body.isspace():
        return b"{}"
    try:
        return body.decode(json.detect_encoding(body)).encode()
    except UnicodeDecodeError as error:
        raise _invalid(f"the body is not UTF-8: see byte {error.start}") from None


def parse_json(body: bytes, settings: Settings) -> dict[str, Any]:
    max_depth = settings.max_json_depth
    too_deep = f"the body is nested over {max_depth} deep (TOKENLINE_MAX_JSON_DEPTH)"
    try:
        # Unlike `json.loads`, this refuses NaN and lone surrogates, and cannot overflow the stack.
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise BadRequestError(too_deep, code="limit_exceeded") from None
        raise _invalid(f"the body is not valid JSON: {_explain(str(error), body)}") from None
    if not isinstance(value, dict):
        raise _invalid("the body must be a JSON object")
    # Checking a body's fields takes the event loop, so its size is settled first.
    if isinstance(messages := value.get("messages"), list):
        settings.check("max_messages", len(messages), "the number of messages", "messages")
    if body.count(b"[") + body.count(b"{") <= max_depth:
        return value
    level: list[dict[str, object] | list[object]] = [value]
    count = 1
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        count += len(level)
        settings.check("max_json_objects", count, "the number of objects and arrays so far")
    if level:
        raise BadRequestError(too_deep, code="limit_exceeded")
    return value


def _explain(reason: str, body: bytes) -> str:
    if "hex escape" in reason:
        return f"a string holds a lone surrogate, which is half a character ({reason})"
    if found := re.search(rb'"(\w{1,40})"\s*:\s*(NaN|-?Infinity)', body):
        return f"{found[1].decode()} is {found[2].decode()} ({reason})"
    return reason


def _invalid(message: str) -> BadRequestError:
    return BadRequestError(message, code="invalid_json")
