"""Turns a failure inside a tokenizer or a template into one of our errors."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

from tokenline.errors import BadRequestError, TokenlineError, first_line

logger = logging.getLogger("tokenline")


@contextlib.contextmanager
def failing_as(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """Raise `error_for(cause)` for any failure, even a Rust panic, which is no `Exception`."""
    try:
        yield
    except (BadRequestError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise error_for(first_line(error)) from error


def tokenizer_error(cause: str) -> TokenlineError:
    """Log the cause, which may hold paths, and return an error that is fit for the client."""
    logger.error("The tokenizer failed: %s", re.split("[`'\"]", cause)[0])  # no quoted user text
    return TokenlineError("the tokenizer failed on this request", code="tokenizer_error")
