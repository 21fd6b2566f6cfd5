"""Turns a failure inside a tokenizer or a template into one of our errors."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator

from tokenline.errors import BadRequestError, TokenlineError, first_line

logger = logging.getLogger("tokenline")


@contextlib.contextmanager
def failing_as(error_for: Callable[[str], Exception]) -> Iterator[None]:
    """Also catches a panic in Rust, which is no `Exception` and has no class to import."""
    try:
        yield
    except (BadRequestError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise error_for(first_line(error)) from error


def tokenizer_error(cause: str) -> TokenlineError:
    """The cause may hold paths, so it goes to the log alone, cut where it begins to quote."""
    logger.error("The tokenizer failed: %s", re.split("[`'\"]", cause)[0])
    return TokenlineError("the tokenizer failed on this request", code="tokenizer_error")
