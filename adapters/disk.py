"""Durable writes for a store that is a folder. obstore's own writes do not call fsync."""

import io
import os
import shutil
import uuid
from pathlib import Path
from typing import IO

_COPY_BYTES = 4 << 20


def write_synced(path: Path, content: bytes | IO[bytes], *, overwrite: bool) -> None:
    """Write a file whose name appears only once all of its content is on the disk. This blocks."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            source = io.BytesIO(content) if isinstance(content, bytes) else content
            shutil.copyfileobj(source, file, _COPY_BYTES)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            partial.replace(path)
        else:
            path.hardlink_to(partial)  # raises `FileExistsError` if the name is taken
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
