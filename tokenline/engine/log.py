"""The log's line for each generation, and the tenant on every line that a request causes."""

import logging
import time

from tokenline.callers import CURRENT_CALLER
from tokenline.engine.generation import Generation
from tokenline.errors import shown
from tokenline.request import Request

logger = logging.getLogger("tokenline")


def log_generation(request: Request, generation: Generation, outcome: str) -> None:
    usage, start = generation.usage, generation.start
    adapter = shown(request.adapter)
    if start and start.adapter_digest:
        adapter += f" digest={start.adapter_digest}"
    if start and start.adapter_version:
        adapter += f" version={start.adapter_version}"
    logger.info(
        "%s %s adapter=%s prompt_tokens=%d cached_tokens=%d completion_tokens=%d seconds=%.2f",
        generation.id,
        outcome,
        adapter,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        time.monotonic() - generation.began,
    )


def add_tenant(record: logging.LogRecord) -> bool:
    """Append the tenant to a log record. Its name holds no `%`, so it is safe in the format."""
    if tenant := CURRENT_CALLER.get().tenant:
        record.msg = f"{record.msg} tenant={tenant}"
    return True
