"""From names, sources and uploads to an adapter's files. What is not async here blocks."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tokenline.errors import AdapterError, hub_refusal

from . import objects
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
class Limits:
    adapter_bytes: int
    upload_bytes: int


@dataclass(frozen=True)
class Incoming:
    """A push's files, which are on this machine by now. `read` blocks."""

    read: Callable[[], Files]
    folder: Path | None = None  # if they will stay there


def is_name(name: str) -> bool:
    return name.isprintable() and re.fullmatch(r"(?!\.)[^/\\]{1,128}", name) is not None


def find_subfolder(directory: Path, name: str) -> Path | None:
    """The folder of that name, unless it is a link that leads out of `directory`."""
    if not is_name(name):
        return None
    folder = directory / name
    with contextlib.suppress(OSError, RuntimeError):  # too long for the disk; a loop of links
        leaves = folder.is_symlink() and directory.resolve() not in folder.resolve().parents
        if folder.is_dir() and not leaves:
            return folder
    return None


def list_subfolders(directory: Path) -> list[str]:
    """The names of those that look like adapters."""
    try:
        folders = [find_subfolder(directory, path.name) for path in directory.iterdir()]
    except OSError:
        return []
    return [path.name for path in folders if path and os.access(path / CONFIG_FILE, os.F_OK)]


@contextlib.asynccontextmanager
async def receive(
    chunks: AsyncIterable[bytes], limits: Limits, check_files: CheckFiles | None
) -> AsyncIterator[Incoming]:
    def read() -> Files:
        files = read_tar(tar, limits.adapter_bytes)
        if check_files:
            check_files(files)
        return files

    with temporary_file() as tar:
        await spool(chunks, tar, limits.upload_bytes)
        yield Incoming(read)


@contextlib.asynccontextmanager
async def open_source(source: str, limits: Limits) -> AsyncIterator[Incoming]:
    scheme = objects.scheme_of(source)
    if scheme in (None, "file"):
        folder = await asyncio.to_thread(fetch, source.removeprefix("file://"))
        yield Incoming(lambda: copy_folder(folder, limits.adapter_bytes)[0], folder)
    elif scheme not in objects.SCHEMES:
        raise AdapterError(f"its source's scheme must be one of {', '.join(objects.SCHEMES)}")
    elif source.lower().endswith(".tar"):
        parent, _, key = source.rpartition("/")
        with temporary_file() as tar:
            with objects.reading_source():
                bucket = objects.open_url(parent)
                await objects.download(bucket, unquote(key), tar, limits.upload_bytes)
            yield Incoming(lambda: read_tar(tar, limits.adapter_bytes))
    else:
        files = await asyncio.to_thread(_read_prefix, source, limits.adapter_bytes)
        yield Incoming(lambda: files)


def _read_prefix(url: str, max_bytes: int) -> Files:
    """The objects under a URL, as a folder."""
    with objects.reading_source():
        bucket = objects.open_url(url)
        listings = (bucket.list_with_delimiter(prefix) for prefix in (None, TEMPLATE_FOLDER))
        sizes = {one["path"]: one["size"] for listing in listings for one in listing["objects"]}
        return read_files(sizes, lambda name: bytes(bucket.get(name).bytes()), max_bytes)


def fetch(source: str) -> Path:
    """A folder, or else a hub id with an optional `@revision`."""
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
