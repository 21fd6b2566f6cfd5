"""What routes share: the engine, and JSON that any line reader can split.

In a value to be written, an iterator stands for an array whose items are made as they are needed.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import islice
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from tokenline.engine import Engine
from tokenline.engine.offload import LOGPROB_BYTES, TINY_BYTES, offload_unless_tiny
from tokenline.errors import BadRequestError
from tokenline.events import Delta

Json = dict[str, Any]

MAX_ECHOED_CHARS = 1 << 24
CHUNK_BYTES = 1 << 20
_ITEMS_PER_PIECE = 64
_JSON = "application/json"

_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=list
).encode


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


CurrentEngine = Annotated[Engine, Depends(_engine)]


def dump(value: Any) -> str:
    """Compact JSON, with the characters escaped that `str.splitlines` takes for line ends."""
    text = _encode(value)
    if text.isascii():
        return text
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def finite(logprob: float) -> float:
    """Return a logprob that JSON can hold.

    JSON has no -inf; OpenAI's API writes -9999 for a token that cannot occur.
    """
    return logprob if logprob > -9999.0 else -9999.0


def json_size(deltas: Iterable[Delta]) -> int:
    """Roughly the bytes that these take in any dialect."""
    size = 0
    for delta in deltas:
        size += len(delta.text) + len(delta.reasoning) + 6 * len(delta.token_ids)
        size += sum(len(call.arguments) for call in delta.tool_calls)
        for entries in (delta.logprobs, delta.prompt_logprobs):
            if entries:
                size += LOGPROB_BYTES * len(entries) * (1 + len(entries[-1].top))
    return size


def check_echo(num_chars: int, n: int) -> None:
    """Refuse a reply that would repeat too much of its prompts."""
    if num_chars * n > MAX_ECHOED_CHARS:
        raise BadRequestError(
            f"the reply would repeat {num_chars * n} characters of the prompt ({num_chars} times "
            f"n), over the limit of {MAX_ECHOED_CHARS}",
            param="prompt",
            code="limit_exceeded",
        )


async def dump_rendered(size_bytes: int, render: Callable[[], Any]) -> str:
    """The JSON of one chunk of a stream."""
    if size_bytes <= TINY_BYTES:
        return dump(render())
    return await offload_unless_tiny(size_bytes, lambda: "".join(_pieces(render())))


async def json_reply(size_bytes: int, render: Callable[[], Any]) -> Response:
    """Reply with the JSON of `render()`, which is about `size_bytes` long.

    A large reply is written as the client reads it, so it is never in memory as a whole.
    """
    if size_bytes <= TINY_BYTES:
        return Response(dump(render()), media_type=_JSON)
    pieces = _pieces(await offload_unless_tiny(size_bytes, render))
    first = await offload_unless_tiny(size_bytes, lambda: _next_chunk(pieces))
    if len(first) < CHUNK_BYTES:
        return Response(first, media_type=_JSON)

    async def chunks() -> AsyncIterator[bytes]:
        chunk = first
        while chunk:
            yield chunk
            chunk = await offload_unless_tiny(size_bytes, lambda: _next_chunk(pieces))

    return StreamingResponse(chunks(), media_type=_JSON)


def _next_chunk(pieces: Iterator[str]) -> bytes:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece.encode()
        if len(chunk) >= CHUNK_BYTES:
            break
    return bytes(chunk)


def _pieces(value: Any) -> Iterator[str]:
    """`dump(value)` in many short calls, as the encoder keeps the GIL until it returns."""
    if isinstance(value, dict) and value:
        for i, (name, item) in enumerate(value.items()):
            yield f"{',' if i else '{'}{dump(name)}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict | str):
        for i, item in enumerate(value):
            yield "," if i else "["
            yield from _pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        separator = ""
        yield "["
        while items := list(islice(value, _ITEMS_PER_PIECE)):
            yield separator + dump(items)[1:-1]
            separator = ","
        yield "]"
    else:
        yield dump(value)
