"""Reads a batch's input, one line at a time. Each line becomes a request or an error."""

import codecs
import hashlib
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tokenline.api.guards.parsing import why_not_json
from tokenline.batch import BatchError
from tokenline.batch.disk_map import DiskMap
from tokenline.errors import BadRequestError, TokenlineError, TooLargeError, shown

NATIVE_ROUTE = "/v1/stream"
ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    NATIVE_ROUTE,
    "/v1/generate",
    "/generate",
)
MAX_LINE_BYTES = 64 << 20
MAX_CUSTOM_ID_CHARS = 1024
# Outputs are resumed by their ids, so a change in how an id is made needs a new version here.
ID_PREFIX = "batch_req_v1_"
_LEADING_CUSTOM_ID = re.compile(rb'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.)*+")')


@dataclass(frozen=True, slots=True)
class LineRequest:
    """What a good line asks for: a JSON body, posted to a route."""

    route: str
    body: bytes


@dataclass(frozen=True, slots=True)
class InputLine:
    """A line that is not blank. Each one gets exactly one line in the output."""

    number: int  # as an editor counts lines
    id: str  # a digest of the line's content, which its result carries
    custom_id: str | None  # None if it has none, or an earlier line has the same
    request: LineRequest | TokenlineError


def count_lines(path: Path) -> int:
    """The number of lines that are not blank. Raises `BatchError` if the file is no input."""
    if path.exists() and not path.is_file():
        raise BatchError(f"the input {path} must be a regular file, as it is read more than once")
    with path.open("rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise BatchError(f"the input {path} is UTF-16; save it as UTF-8")
    return sum(1 for _ in _numbered_lines(path))


def read_lines(path: Path) -> Generator[InputLine, None, None]:
    """Parse each line that is not blank.

    The ids do not depend on line numbers, so lines may be added to a half-finished input.
    """
    with closing(DiskMap()) as line_by_custom_id, closing(DiskMap()) as count_by_id:
        for number, content in _numbered_lines(path):
            custom_id, request = _parse(content)
            if custom_id is not None:
                if first := line_by_custom_id.get(custom_id):
                    message = f"custom_id {shown(custom_id)} is already used by line {first}"
                    custom_id, request = (
                        None,
                        _line_error("duplicate_custom_id", message, "custom_id"),
                    )
                else:
                    line_by_custom_id.put(custom_id, number)
            line_id = ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]
            if custom_id is None:  # only such lines can equal an earlier one
                count = (count_by_id.get(line_id) or 0) + 1
                count_by_id.put(line_id, count)
                line_id += f"_{count}"
            yield InputLine(number, line_id, custom_id, request)


def _numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Lines that are not blank, with no BOM or line end. One that is too long is cut short."""
    read_limit = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(read_limit), b""), 1):
            content = line.removeprefix(codecs.BOM_UTF8)  # files that were joined each bring one
            if len(line) == read_limit and not line.endswith(b"\n"):
                while (rest := file.readline(1 << 20)) and not rest.endswith(b"\n"):
                    pass
            else:
                content = content.strip()
            if content:
                yield number, content[: MAX_LINE_BYTES + 1]


def _parse(content: bytes) -> tuple[str | None, LineRequest | TokenlineError]:
    try:
        fields = _json_object(content)
    except TokenlineError as error:
        return _leading_custom_id(content), error.with_traceback(None)
    custom_id = fields.get("custom_id")
    if custom_id is None:
        return None, _line_error("missing_field", "custom_id is needed", "custom_id")
    if not _is_custom_id(custom_id):
        rule = f"a string of 1 to {MAX_CUSTOM_ID_CHARS} characters"
        message = f"custom_id should be {rule} (got {shown(custom_id)})"
        return None, _line_error("invalid_value", message, "custom_id")
    return custom_id, _request(fields)


def _json_object(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_LINE_BYTES:
        raise TooLargeError(f"the line is over the limit of {MAX_LINE_BYTES} bytes")
    try:
        fields = from_json(content.decode(), allow_inf_nan=False)
    except UnicodeDecodeError as error:
        raise _line_error(
            "invalid_json", f"the line is not UTF-8: see byte {error.start}"
        ) from None
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _line_error("limit_exceeded", "the line is nested too deep") from None
        reason = why_not_json(error, content).replace("at line 1 column", "at column")
        raise _line_error("invalid_json", f"the line is not valid JSON: {reason}") from None
    if not isinstance(fields, dict):
        raise _line_error("invalid_json", "the line must be a JSON object")
    return fields


def _leading_custom_id(content: bytes) -> str | None:
    """Find the `custom_id` at the start of a line that cannot be parsed."""
    if match := _LEADING_CUSTOM_ID.match(content):
        with suppress(ValueError):
            if _is_custom_id(custom_id := from_json(match[1])):
                return str(custom_id)
    return None


def _is_custom_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_CUSTOM_ID_CHARS


def _request(fields: dict[str, Any]) -> LineRequest | TokenlineError:
    method, route, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    if str(method).upper() != "POST":
        return _line_error("wrong_method", f"method should be POST (got {shown(method)})", "method")
    if route not in ROUTES:
        message = f"url should be one of {', '.join(ROUTES)} (got {shown(route)})"
        return _line_error("no_route", message, "url")
    if not isinstance(body, dict):
        return _line_error("invalid_value", f"body should be an object (got {shown(body)})", "body")
    for name in ("stream", "background"):
        if body.get(name) is True:
            message = f"{name} cannot be true in a batch, which writes whole replies"
            return _line_error("unsupported_value", message, name)
    if route == "/v1/responses" and body.get("store") is None:
        body["store"] = False  # or a long batch would fill the server's store of responses
    return LineRequest(route, to_json(body))


def _line_error(code: str, message: str, param: str | None = None) -> BadRequestError:
    return BadRequestError(message, param=param, code=code)
