"""Fetches an adapter's files from a folder, the hub, a bucket or an upload.

Every function here that is not async blocks.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tokenline.errors import AdapterError, hub_refusal

from . import object_stores
from .archive import read_tar, spool, temporary_file
from .config import CONFIG_FILE
from .folder import (
    NAMED_TEMPLATES,
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
    Files,
    copy_folder,
    read_files,
)
from .tensors import WEIGHT_FILES

CheckFiles = Callable[[Files], None]
NAME_RULE = "1 to 128 printable characters, with no slash and no dot at the start"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class SizeLimits:
    """The most bytes that an adapter's files, and a tar that holds them, may have."""

    adapter_bytes: int
    upload_bytes: int


@dataclass(frozen=True)
class IncomingFiles:
    """The files of a push, once they are on this machine. `read` blocks."""

    read: Callable[[], Files]
    folder: Path | None = None  # set if they are in a folder that outlives the push


def is_name(name: str) -> bool:
    return name.isprintable() and re.fullmatch(r"(?!\.)[^/\\]{1,128}", name) is not None


def find_subfolder(directory: Path, name: str) -> Path | None:
    """Return the folder of that name, unless it is a link that leads out of `directory`."""
    if not is_name(name):
        return None
    folder = directory / name
    with contextlib.suppress(OSError, RuntimeError):  # too long for the disk; a loop of links
        leaves = folder.is_symlink() and directory.resolve() not in folder.resolve().parents
        if folder.is_dir() and not leaves:
            return folder
    return None


def list_subfolders(directory: Path) -> list[str]:
    """Return the names of the subfolders that have an adapter config."""
    try:
        folders = [find_subfolder(directory, path.name) for path in directory.iterdir()]
    except OSError:
        return []
    return [path.name for path in folders if path and os.access(path / CONFIG_FILE, os.F_OK)]


@contextlib.asynccontextmanager
async def receive(
    chunks: AsyncIterable[bytes], limits: SizeLimits, check_files: CheckFiles | None
) -> AsyncIterator[IncomingFiles]:
    """Receive an uploaded tar into a temporary file, which lasts as long as the context."""

    def read() -> Files:
        files = read_tar(tar, limits.adapter_bytes)
        if check_files:
            check_files(files)
        return files

    with temporary_file() as tar:
        await spool(chunks, tar, limits.upload_bytes)
        yield IncomingFiles(read)


@contextlib.asynccontextmanager
async def open_source(source: str, limits: SizeLimits) -> AsyncIterator[IncomingFiles]:
    """Fetch from a folder, a hub id, or the URL of a tar or a prefix in a bucket."""
    scheme = object_stores.scheme_of(source)
    if scheme in (None, "file"):
        folder = await asyncio.to_thread(fetch, source.removeprefix("file://"))
        yield IncomingFiles(lambda: copy_folder(folder, limits.adapter_bytes)[0], folder)
    elif scheme not in object_stores.SCHEMES:
        raise AdapterError(f"its source's scheme must be one of {', '.join(object_stores.SCHEMES)}")
    elif source.lower().endswith(".tar"):
        parent, _, key = source.rpartition("/")
        with temporary_file() as tar:
            with object_stores.reading_source():
                bucket = object_stores.open_url(parent)
                await object_stores.download(bucket, unquote(key), tar, limits.upload_bytes)
            yield IncomingFiles(lambda: read_tar(tar, limits.adapter_bytes))
    else:
        files = await asyncio.to_thread(_read_prefix, source, limits.adapter_bytes)
        yield IncomingFiles(lambda: files)


def _read_prefix(url: str, max_bytes: int) -> Files:
    """Read the objects under a URL as if they were a folder."""
    with object_stores.reading_source():
        bucket = object_stores.open_url(url)
        listings = (bucket.list_with_delimiter(prefix) for prefix in (None, TEMPLATE_FOLDER))
        sizes = {item["path"]: item["size"] for listing in listings for item in listing["objects"]}
        return read_files(sizes, lambda name: bytes(bucket.get(name).bytes()), max_bytes)


def fetch(source: str) -> Path:
    """Return `source` if it is a folder, or else download it as a hub id, `repo[@revision]`."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if source and (folder := Path(source).expanduser()).is_dir():
            return folder.resolve()
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id:
        raise AdapterError("its source is neither a folder on the server nor a hub id")

    from huggingface_hub import snapshot_download

    for weights in WEIGHT_FILES:
        files = [CONFIG_FILE, weights, *TOKENIZER_FILES, NAMED_TEMPLATES]
        try:
            found = snapshot_download(
                hub_id["repo"], revision=hub_id["revision"], allow_patterns=files
            )
        except Exception as error:  # the hub's messages hold addresses and paths
            raise AdapterError(
                "its source is not a folder on the server, and could not be fetched from the hub "
                f"({hub_refusal(error) or type(error).__name__})"
            ) from error
        if Path(found, weights).exists():
            break
    return Path(found)
