"""Reads from S3, GCS and Azure through obstore, which takes credentials from the environment."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO

from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from tokenline.errors import AdapterError, first_line

from .archive import check_upload_size

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl")
FAILURES = (BaseError, OSError, ValueError)  # obstore raises all three; a timeout is an OSError
logger = logging.getLogger("tokenline")


def scheme_of(place: str) -> str | None:
    match = re.match(r"([a-z][a-z0-9+.-]*)://", place, re.IGNORECASE)
    return match[1].lower() if match else None


def open_url(url: str) -> ObjectStore:
    # The defaults would retry for three minutes, and cut off any transfer after 30 seconds.
    return from_url(
        url,
        client_options={
            "timeout": timedelta(minutes=15),
            "read_timeout": timedelta(seconds=30),
            "allow_http": True,  # only if the operator's own endpoint starts with http://
        },
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
    )


async def download(objects: ObjectStore, key: str, file: IO[bytes], max_bytes: int | None) -> None:
    found = await objects.get_async(key)
    if max_bytes is not None:
        check_upload_size(found.meta["size"], max_bytes)
    async for chunk in found.stream():
        await asyncio.to_thread(file.write, chunk)


@contextmanager
def reading_source() -> Iterator[None]:
    """Turn obstore's errors into `AdapterError`. Their text holds addresses, so it is logged."""
    try:
        yield
    except FileNotFoundError:
        raise AdapterError("its source does not exist in the object store") from None
    except FAILURES as error:
        logger.warning("An adapter's source cannot be read: %s", first_line(error))
        raise AdapterError(
            "its source cannot be read from the object store; the server's log has the cause"
        ) from None
