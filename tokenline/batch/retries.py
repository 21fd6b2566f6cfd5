"""Decides whether a failure is retried, becomes an error line, or stops the whole run."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable

from tokenline.batch import BatchError
from tokenline.batch.input_file import LineRequest
from tokenline.batch.results import Outcome, read_reply
from tokenline.batch.service import Service
from tokenline.client.call import GATEWAY_STATUSES
from tokenline.client.reader import TransportError
from tokenline.errors import TokenlineError

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 15
MAX_RETRY_AFTER_SECONDS = 300
MAX_SERVER_ERRORS = 3  # for one line; the first may only mean that the server was going down
_BUSY = 429
_KEY_REFUSED = (401, 403, 407)


class RetryingSender:
    """Posts a line until it has a result. Raises `BatchError` when no line could get one.

    A busy service is waited for without limit. One that is down gets `retry_seconds` to come back.
    """

    def __init__(
        self, service: Service, retry_seconds: float, on_retry: Callable[[str], object]
    ) -> None:
        self._service = service
        self._retry_seconds = retry_seconds
        self._on_retry = on_retry
        self._last_heard = time.monotonic()  # when the service last showed that it is up

    async def send(self, request: LineRequest, line_number: int) -> Outcome:
        failing_since: float | None = None
        num_server_errors = 0
        for num_retries in itertools.count():
            outcome, asked_seconds = await self._try(request)
            error, now = outcome.error, time.monotonic()
            if error and _is_down(error):
                failing_since = max(failing_since or now, self._last_heard)
                if now - failing_since >= self._retry_seconds:
                    waited = f"gave up on line {line_number} after {self._retry_seconds:g} s"
                    raise BatchError(f"{waited}: {error.message}")
            else:
                self._last_heard = now
                if error is None:
                    break
                if error.status != _BUSY:
                    if _would_fail_every_line(outcome, error):
                        raise BatchError(f"line {line_number}: {error.message}")
                    num_server_errors += 1
                    if error.status < 500 or num_server_errors == MAX_SERVER_ERRORS:
                        break
            self._on_retry(error.message)
            await asyncio.sleep(asked_seconds + _backoff_seconds(num_retries))
        return outcome

    async def _try(self, request: LineRequest) -> tuple[Outcome, int]:
        """The outcome, and the seconds that the reply's `Retry-After` asks to wait."""
        try:
            reply = await self._service.post(request)
        except TransportError as error:
            return Outcome(None, error), 0
        asked = reply.headers.get("Retry-After", "")
        seconds = min(int(asked[:9]), MAX_RETRY_AFTER_SECONDS) if asked.isdecimal() else 0
        return read_reply(request.route, reply), seconds


def _is_down(error: TokenlineError) -> bool:
    return isinstance(error, TransportError) or error.status in GATEWAY_STATUSES


def _would_fail_every_line(outcome: Outcome, error: TokenlineError) -> bool:
    """Whether the key was refused, or something other than the service answered."""
    is_about_the_body = error.status in (400, 413)  # a gateway says that in a page of its own
    return error.status in _KEY_REFUSED or (outcome.response is None and not is_about_the_body)


def _backoff_seconds(num_retries: int) -> float:
    """Exponential backoff with jitter, so that failed lines do not all retry at once."""
    longest = min(FIRST_PAUSE_SECONDS * 2 ** min(num_retries, 16), MAX_PAUSE_SECONDS)
    return random.uniform(longest / 2, longest)
