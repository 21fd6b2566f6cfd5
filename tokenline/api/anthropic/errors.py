"""Errors in Anthropic's shape, and which requests get them."""

from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from tokenline.errors import ContextLengthError, TokenlineError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def speaks_anthropic(scope: Scope) -> bool:
    """Whether a request is to be answered in Anthropic's shapes.

    OpenAI's API has `/v1/models` too. There, a header of Anthropic's clients decides.
    """
    path: str = scope["path"]
    if path.startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def error_body(error: TokenlineError) -> dict[str, Any]:
    """Return an error in Anthropic's shape, with our `param` and `code` added."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if isinstance(error, ContextLengthError):
        # Claude Code knows an overflow by these words, and then shortens the conversation.
        longest = min(error.context, error.prompt_tokens - 1)  # a reply needs one token
        message = f"prompt is too long: {error.prompt_tokens} tokens > {longest} maximum: {message}"
    return {"type": "error", "error": error.body() | {"type": kind, "message": message}}
