"""One generation over HTTP: what to send next, and whether to try again. No I/O happens here."""

from typing import Any
from urllib.parse import quote

from tokenline.client.reader import StreamReader, TransportError
from tokenline.client.types import Fields, Prompt, encode_body
from tokenline.errors import TokenlineError

GATEWAY_STATUSES = (502, 503, 504)
CANCEL_SECONDS = 2


class StreamCall:
    """The state of one generation, across the connections that a resumable stream may need.

    Its methods return requests as the arguments of httpx's `request`.
    """

    def __init__(self, prompt: Prompt, fields: Fields, retries: int) -> None:
        self.reader = StreamReader()
        self._body = encode_body(prompt, fields)
        self._resumable = bool(fields.get("resumable"))
        self._retries = retries
        self._failures = 0  # in a row, with no whole line between them
        self._lines_at_failure = 0

    def next_request(self) -> dict[str, Any]:
        """The request that starts the stream, or that resumes it after its last event."""
        self.reader.drop_partial_line()
        if self.reader.stream_id is None:
            # Before the start event there is no id to resume by, but nothing has been handed out
            # either, so asking anew repeats nothing. The server drops the other in its grace time.
            headers = {"Content-Type": "application/json"}
            return {"method": "POST", "url": "v1/stream", "content": self._body, "headers": headers}
        return {"method": "GET", "url": self._url(), "params": {"after": self.reader.next_seq - 1}}

    def seconds_until_retry(self, error: TokenlineError | None) -> float | None:
        """StreamHow long to wait before reconnecting, or None if the stream is whole.

        `error` is what ended the connection, if it failed. Raises if a retry cannot help.
        """
        is_cut = error is None or isinstance(error, TransportError)
        if self.reader.ended and is_cut:
            return None
        if self.reader.lines_read > self._lines_at_failure:
            self._failures, self._lines_at_failure = 0, self.reader.lines_read
        self._failures += 1
        error = error or TransportError(f"the stream was cut after {self.reader.next_seq} events")
        is_transient = is_cut or (not self.reader.ended and error.status in GATEWAY_STATUSES)
        if not (self._resumable and is_transient) or self._failures > self._retries:
            raise error
        return 0 if self._failures == 1 else min(0.025 * 2.0 ** min(self._failures, 8), 4)

    def cancel_request(self) -> dict[str, Any] | None:
        """The request that stops an unfinished resumable stream, which outlives its connection."""
        if not self._resumable or self.reader.ended or self.reader.stream_id is None:
            return None
        return {"method": "DELETE", "url": self._url(), "timeout": CANCEL_SECONDS}

    def _url(self) -> str:
        return f"v1/stream/{quote(self.reader.stream_id or '', safe='')}"
