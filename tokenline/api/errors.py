"""Every refusal and failure leaves as `{"error": {"message", "type", "param", "code"}}`.

On Anthropic's routes it has that API's envelope and types.
"""

import json

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from tokenline.api.anthropic.errors import error_body, speaks_anthropic
from tokenline.api.body import invalid_field
from tokenline.errors import BadRequestError, NotFoundError, TokenlineError, shown

METRICS = "tokenline.metrics"  # the key in a request's scope
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ErrorDetail(BaseModel):
    """What went wrong. `param` names the request's field, if one is the cause."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    """The body of a reply with an error status."""

    error: ErrorDetail


def count_error(scope: Scope, error: TokenlineError) -> TokenlineError:
    scope[METRICS].errors[error.code] += 1
    return error


def error_response(scope: Scope, error: TokenlineError) -> Response:
    count_error(scope, error)
    body = error_body(error) if speaks_anthropic(scope) else {"error": error.body()}
    headers = _HEADERS.get(error.status)
    if error.retry_after_seconds is not None:
        headers = {"Retry-After": str(error.retry_after_seconds)}
    return Response(json.dumps(body), error.status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    for kind in (TokenlineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, TokenlineError):
        return error_response(request.scope, error)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]  # its `loc` starts with "body" or "query"
        return error_response(request.scope, invalid_field(problem | {"loc": problem["loc"][1:]}))
    if not isinstance(error, HTTPException):  # the server logs the traceback
        return error_response(request.scope, TokenlineError("the server failed; see its log"))
    route = f"{request.method} {shown(request.scope['path'])}"
    if error.status_code == 404:
        return error_response(request.scope, NotFoundError(f"no route {route}", code="no_route"))
    code = "wrong_method" if error.status_code == 405 else None
    response = error_response(request.scope, BadRequestError(f"{route}: {error.detail}", code=code))
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
