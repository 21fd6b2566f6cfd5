"""Parses and checks the bytes of the native stream. No I/O happens here.

Every event that comes out follows the one before it: `seq` has no gap, and each delta's `offset`
is the length of its choice's text so far. Whatever the bytes, only a `TokenlineError` is raised.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from tokenline import errors
from tokenline.client.types import Event, Start
from tokenline.errors import TokenlineError, shown
from tokenline.events import Delta, Done

MAX_LINE_BYTES = 16 << 20
_EVENT_PARSERS: dict[str, TypeAdapter[Any]] = {
    "start": TypeAdapter(Start),
    "delta": TypeAdapter(Delta),
    "done": TypeAdapter(Done),
}
# The errors that can be rebuilt from a reply's fields. A class comes before its subclasses.
_ERROR_CLASSES = [
    kind
    for kind in vars(errors).values()
    if isinstance(kind, type)
    and issubclass(kind, TokenlineError)
    and kind.__init__ is TokenlineError.__init__
]


class TransportError(TokenlineError):
    """The server could not be reached, went silent, or the reply was cut before its end."""

    code = "transport_failed"


class BrokenStreamError(TokenlineError):
    """What arrived is not our protocol, or has lost or repeated something."""

    code = "broken_stream"


class StreamReader:
    """Reads one stream, which may come over several connections."""

    def __init__(self) -> None:
        self.stream_id: str | None = None
        self.next_seq = 0
        self.lines_read = 0
        self.ended = False  # by a done or an error event
        self._offsets: Counter[int] = Counter()
        self._partial_line = bytearray()

    def feed(self, data: bytes) -> Iterator[Event]:
        """Yield the events that these bytes complete. An error event is raised."""
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            self._buffer(line_end)
            line = bytes(self._partial_line)
            self.drop_partial_line()
            self.lines_read += 1
            if line.strip() and (event := self._read(line)):
                yield event
        self._buffer(rest)

    def drop_partial_line(self) -> None:
        """Forget an unfinished line, which a new connection will send again."""
        self._partial_line.clear()

    def _buffer(self, part: bytes) -> None:
        if len(self._partial_line) + len(part) > MAX_LINE_BYTES:
            raise BrokenStreamError(f"a line of the stream is over {MAX_LINE_BYTES} bytes")
        self._partial_line += part

    def _read(self, line: bytes) -> Event | None:
        try:
            fields = from_json(line)
            kind = fields["type"]
            if kind == "error":
                self.ended = True
                raise _rebuild_error(fields["error"])
            if kind == "delta" and fields.get("logprobs"):
                fields["logprobs"] = [_with_pieces(entry) for entry in fields["logprobs"]]
            event: Event | None = (
                _EVENT_PARSERS[kind].validate_python(fields) if kind in _EVENT_PARSERS else None
            )
        except (ValueError, LookupError, TypeError):
            text = line[:100].decode(errors="replace")
            raise BrokenStreamError(f"a line of the stream is no event: {shown(text)}") from None
        # A ping has no `seq`. A kind that a newer server adds may have one, and is only counted.
        if event or "seq" in fields:
            self._check_order(fields.get("seq"), event)
        return event

    def _check_order(self, seq: object, event: Event | None) -> None:
        if seq != self.next_seq:
            raise BrokenStreamError(f"event {shown(seq)} came where {self.next_seq} was due")
        if self.ended or isinstance(event, Start) != (seq == 0):
            raise BrokenStreamError(f"event {seq} is outside the stream's start and end")
        if isinstance(event, Start):
            self.stream_id = event.id
        elif isinstance(event, Delta):
            if event.offset != (due := self._offsets[event.index]):
                raise BrokenStreamError(f"event {seq} has offset {event.offset}, not {due}")
            self._offsets[event.index] += len(event.text)
        elif isinstance(event, Done):
            if not self._offsets:
                raise BrokenStreamError("the stream ended with no choice")
            self.ended = True
        self.next_seq += 1


def http_error(status: int, body: bytes) -> TokenlineError:
    """The error that the server raised, or one that quotes what a gateway answered."""
    try:
        error = _rebuild_error(from_json(body)["error"], status)
    except (ValueError, LookupError, TypeError):
        text = " ".join(body[:400].decode(errors="replace").split())
        error = TokenlineError(f"the server answered {status}: {shown(text)}", code="http_error")
    error.status = status
    return error


def _rebuild_error(detail: Any, status: int | None = None) -> TokenlineError:
    message, code = str(detail["message"]), str(detail["code"])
    # An error event has no status, so its class is found by its type.
    candidates = [
        k for k in _ERROR_CLASSES if (k.status == status if status else k.type == detail["type"])
    ]
    kind = next(
        (k for k in candidates if k.code == code), candidates[0] if candidates else TokenlineError
    )
    param = detail.get("param")
    return kind(message, param=None if param is None else str(param), code=code)


def _with_pieces(entry: Any) -> dict[str, Any]:
    """The wire has each token's text, where `TokenLogprob` keeps bytes."""
    fields = {**entry, "piece": _piece(entry)}
    return fields | {"top": [{**other, "piece": _piece(other)} for other in fields.get("top", ())]}


def _piece(entry: Any) -> Any:
    return bytes(list(entry["bytes"])) if "bytes" in entry else entry["text"]
