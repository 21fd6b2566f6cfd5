"""From names and sources to folders on this machine. Whatever touches a disk or the hub blocks."""

import contextlib
import os
import re
from pathlib import Path

from tokenline.errors import AdapterError, hub_refusal

from .config import CONFIG_FILE
from .folder import NAMED_TEMPLATES, TOKENIZER_FILES
from .tensors import WEIGHT_FILES

NAME_RULE = "1 to 128 printable characters, with no slash and no dot at the start"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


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
