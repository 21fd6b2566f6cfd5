"""Every error that a user or an operator is meant to read."""

from typing import Any


class StartupError(Exception):
    """A setting, model or adapter that the service cannot start with. The message is one line."""


class TokenlineError(Exception):
    """A request that failed. The message goes to the client, so it holds no path or traceback."""

    status = 500
    type = "server_error"
    code = "internal_error"
    retry_after_seconds: int | None = None  # None is the usual wait for its status

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code or self.code

    def body(self) -> dict[str, Any]:
        return {"message": self.message, "type": self.type, "param": self.param, "code": self.code}


class BadRequestError(TokenlineError):
    """A request that is malformed, or has a value out of range."""

    status = 400
    type = "invalid_request_error"
    code = "invalid_value"


class UnsupportedError(BadRequestError):
    """A valid option that this model or runner cannot honour."""

    code = "unsupported_value"


class ContextLengthError(BadRequestError):
    """A prompt that leaves too little of the context. Dialects word this in their own ways.

    `prompt_tokens` is a lower bound if the prompt was too large to be worth tokenizing.
    """

    code = "context_length_exceeded"

    def __init__(self, message: str, *, param: str, prompt_tokens: int, context: int) -> None:
        super().__init__(message, param=param)
        self.prompt_tokens = prompt_tokens
        self.context = context


class AdapterError(BadRequestError):
    """An adapter that cannot be read, or that would not give peft's output."""

    code = "invalid_adapter"


class UnauthorizedError(TokenlineError):
    """A key that is missing or not known."""

    status = 401
    type = "authentication_error"
    code = "invalid_api_key"


class ForbiddenError(TokenlineError):
    """An action that this key, origin or host is not allowed."""

    status = 403
    type = "permission_error"
    code = "forbidden"


class NotFoundError(TokenlineError):
    """A model, adapter or stored object that does not exist, or that the caller may not see."""

    status = 404
    type = "invalid_request_error"
    code = "model_not_found"


class GoneError(TokenlineError):
    """A stream that can no longer be resumed."""

    status = 410
    type = "invalid_request_error"
    code = "stream_gone"


class PreconditionError(TokenlineError):
    """An `If-Match` or `If-None-Match` header that does not hold."""

    status = 412
    type = "invalid_request_error"
    code = "precondition_failed"


class TooLargeError(TokenlineError):
    """A request body or an upload that is over its size limit."""

    status = 413
    type = "invalid_request_error"
    code = "body_too_large"


class OverloadedError(TokenlineError):
    """A request that is over a limit on load or usage, and may be tried again later."""

    status = 429
    type = "rate_limit_error"
    code = "queue_full"


class UnavailableError(TokenlineError):
    """A request that the service cannot take now, as while it starts or stops."""

    status = 503
    code = "not_ready"


def first_line(error: BaseException) -> str:
    """Cut a library's exception down to what fits in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def hub_refusal(error: BaseException | None) -> str | None:
    """Explain why the model hub refused a download, or return None if it did not.

    The hub's own message says only "401 Client Error".
    """
    reasons = {
        "GatedRepoError": "it is gated: accept its terms on the hub, and set HF_TOKEN to a token "
        "of that account",
        "RepositoryNotFoundError": "the hub has no such repository, or it is private and needs "
        "HF_TOKEN",
        "RevisionNotFoundError": "its repository has no such revision",
    }
    while error is not None:
        if reason := reasons.get(type(error).__name__):
            return reason
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            return "the hub denies access: if it is gated or private, check HF_TOKEN"
        error = error.__cause__
    return None


def shown(value: object, limit: int = 80) -> str:
    """Quote, escape and shorten a user's value, for use in a message."""
    text = repr(value[: limit + 1] if isinstance(value, str | list | tuple) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."
