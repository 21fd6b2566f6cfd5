"""The line of the output that a reply or a fault becomes, in OpenAI's batch format."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from tokenline import events
from tokenline.api import ignored
from tokenline.api.guards.gate import DIGEST_HEADER
from tokenline.api.native.wire import wire_completion
from tokenline.batch.input_file import NATIVE_ROUTE, InputLine
from tokenline.batch.service import HttpReply
from tokenline.client.reader import BrokenStreamError, StreamReader, TransportError, http_error
from tokenline.client.types import Reply
from tokenline.errors import TokenlineError

_KEPT_HEADERS = (DIGEST_HEADER, ignored.HEADER)  # they say what no body does


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one try at a line ended. With no response, the line did not reach a route."""

    response: dict[str, Any] | None
    error: TokenlineError | None


def read_reply(route: str, reply: HttpReply) -> Outcome:
    """Parse a route's reply. One that is cut short, or is not JSON, gives no response."""
    error, body = None, _json_object(reply.content)
    if reply.status != 200:
        error = http_error(reply.status, reply.content)
    elif route == NATIVE_ROUTE:
        try:
            body = _whole_native_reply(reply.content)
        except (TransportError, BrokenStreamError) as failure:
            return Outcome(None, failure)
        except TokenlineError as failure:  # the stream ended with an error event
            error, body = failure, {"error": failure.body()}
    elif body is None:
        return Outcome(None, BrokenStreamError(f"the reply of {route} is not a JSON object"))
    if body is None:
        return Outcome(None, error)
    response = {"status_code": error.status if error else reply.status, "body": body}
    if headers := {name: reply.headers[name] for name in _KEPT_HEADERS if name in reply.headers}:
        response["headers"] = headers
    return Outcome(response, error)


def result_line(line: InputLine, outcome: Outcome) -> dict[str, Any]:
    """Build an output line. Its id comes first, because that is how a torn line is recognized."""
    if response := outcome.response:
        response = {"request_id": str(response["body"].get("id") or line.id)} | response
    result = {"id": line.id, "custom_id": line.custom_id, "response": response}
    if (error := outcome.error) is None:
        return result | {"error": None}
    message = f"line {line.number}: {error.message}"
    detail = {"code": error.code, "message": message, "param": error.param, "line": line.number}
    return result | {"error": detail}


def _json_object(content: bytes) -> dict[str, Any] | None:
    try:
        value = from_json(content, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _whole_native_reply(content: bytes) -> dict[str, Any]:
    """The stream, checked and joined into what `/bento/generate` returns."""
    reader = StreamReader()
    stream = list(reader.feed(content))
    if not reader.ended:
        raise TransportError(f"the stream was cut after {reader.next_seq} events")
    reply = Reply.from_events(stream)
    start = events.Start(
        id=reply.id,
        model=reply.model,
        adapter=None,
        prompt_ids=reply.prompt_token_ids or (),
        adapter_digest=reply.adapter_digest,
        adapter_version=reply.adapter_version,
    )
    whole = events.Completion(start, reply.choices, reply.usage)
    return wire_completion(whole, prompt_ids=reply.prompt_token_ids is not None)
