"""A body's bytes as JSON. Its limits are checked before any object is built."""

import json
import re
from itertools import accumulate
from typing import Any

from pydantic_core import from_json

from tokenline.errors import BadRequestError
from tokenline.settings import Settings

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def parse_json(content: bytes | bytearray, settings: Settings) -> dict[str, Any]:
    """Parse a body within the limits of the settings. A blank body is an empty object."""
    if not content or content.isspace():
        return {}
    try:
        body = content.decode(json.detect_encoding(content)).encode()
    except UnicodeDecodeError as error:
        raise _invalid(f"the body is not UTF-8: see byte {error.start}") from None
    _check_nesting(body, settings)
    try:
        # Unlike `json.loads`, this refuses NaN and lone surrogates, and cannot overflow the stack.
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise _invalid(f"the body is not valid JSON: {why_not_json(error, body)}") from None
    if not isinstance(value, dict):
        raise _invalid("the body must be a JSON object")
    if isinstance(messages := value.get("messages"), list):
        settings.check("max_messages", len(messages), "the number of messages", "messages")
        # Some templates need a message for each call, and take time by the square of their number.
        calls = (message.get("tool_calls") for message in messages if isinstance(message, dict))
        num_calls = sum(len(listed) for listed in calls if isinstance(listed, list))
        settings.check("max_messages", num_calls, "the number of past calls", "messages")
    return value


def count_objects(text: bytes) -> int:
    """The objects and arrays that parsing would build."""
    return _num_opened(_brackets(text))


def _check_nesting(body: bytes, settings: Settings) -> None:
    max_depth = settings.max_json_depth
    if _num_opened(body) <= min(max_depth, settings.max_json_objects):
        return
    brackets = _brackets(body)
    allowed = brackets[: 2 * settings.max_json_objects]
    if max(accumulate(map(_DEPTH_STEPS.__getitem__, allowed)), default=0) > max_depth:
        message = f"the body is nested over {max_depth} deep (TOKENLINE_MAX_JSON_DEPTH)"
        raise BadRequestError(message, code="limit_exceeded")
    settings.check("max_json_objects", _num_opened(brackets), "the number of objects and arrays")


def _brackets(text: bytes) -> bytes:
    """Those outside strings. With the escapes gone, each quote opens or closes a string."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_BRACKETS.replace(b'"', b"")).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2])


def _num_opened(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def why_not_json(error: ValueError, body: bytes) -> str:
    """The parser's reason, with the cause in plain words where the parser does not name it."""
    reason = str(error)
    if "hex escape" in reason:
        return f"a string holds a lone surrogate, which is half a character ({reason})"
    if found := re.search(rb'"(\w{1,40})"\s*:\s*(NaN|-?Infinity)', body):
        return f"{found[1].decode()} is {found[2].decode()} ({reason})"
    return reason


def _invalid(message: str) -> BadRequestError:
    return BadRequestError(message, code="invalid_json")
