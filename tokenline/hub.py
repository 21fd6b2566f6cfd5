"""Turns the `MODEL` setting into a folder on this machine."""

import atexit
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, cached_assets_path, hf_hub_download, snapshot_download
from huggingface_hub.errors import RevisionNotFoundError

from tokenline import repository
from tokenline.errors import StartupError, first_line, hub_refusal, shown
from tokenline.gguf.names import is_gguf, parts_of, pick

PARALLEL_DOWNLOADS = 8


def model_folder(source: str) -> Path:
    """For a folder, a GGUF file, `folder:TAG`, or `hub id[:TAG][@revision]`, which is downloaded.

    A GGUF gets a folder in the cache, with its config and tokenizer in transformers' format.
    """
    path, tag = _locate(source)
    if path.is_file():
        return _gguf_folder(source, path.parent, path.name, None)
    names = repository.list_files(path)
    if tag or _is_only_gguf(path, [*names, *_gguf_files(path)]):
        return _gguf_folder(source, path, None, tag)
    _check_kind(source, path, names)
    return _without_byte_order_marks(path.resolve())


def model_files(folder: Path) -> list[str]:
    """The files that serving reads, relative to `folder`: no optimizer state, no other format."""
    names = repository.list_files(folder)
    if not (weights := repository.weight_files(folder, names)):
        raise StartupError(f"the model cannot be stored: {repository.NO_WEIGHTS}")
    return [*repository.small_files(names), *weights]


def download_files(repo: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Fetch files of one commit into the hub's cache, and return that commit's folder.

    `snapshot_download` would list the repository again by its commit, which some mirrors cannot do.
    """
    fetch = partial(
        hf_hub_download, repo, revision=HfApi().resolve_revision(repo, revision=revision)
    )
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        first_path, *_ = pool.map(fetch, files)
    return Path(first_path).parents[files[0].count("/")]


def _locate(source: str) -> tuple[Path, str | None]:
    """A file or a folder, and the tag of the GGUF that is wanted from a folder."""
    if (path := Path(source).expanduser()).exists():
        if not (path.is_dir() or path.is_file()):
            raise _refusal(source, "it is not a folder or a GGUF file")
        return path, None
    place, _, tag = source.rpartition(":")
    if place and (path := Path(place).expanduser()).is_dir():
        return path, tag
    is_path = source.startswith((".", "/", "~"))
    # The name of a repository may end in .gguf, too.
    if is_path or (not place and is_gguf(source) and source.count("/") != 1):
        raise StartupError(f"TOKENLINE_MODEL={shown(source, 200)} is not a folder or a file")
    tag, _, revision = tag.partition("@") if place else ("", "", "")
    name, _, early_revision = (place or source).partition("@")
    return _download(source, name, revision or early_revision or None, tag), tag


def _gguf_files(folder: Path) -> list[str]:
    """Repositories keep the parts of a large model in a folder of their own."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    found = (path for path in paths if is_gguf(path.name) and path.is_file())
    return [path.relative_to(folder).as_posix() for path in found]


def _is_only_gguf(folder: Path, names: list[str]) -> bool:
    return any(map(is_gguf, names)) and not repository.weight_files(folder, names)


def _gguf_folder(source: str, folder: Path, file: str | None, tag: str | None) -> Path:
    # Only a GGUF needs these, and they take a moment to import.
    from tokenline.gguf.folder import derived_folder
    from tokenline.gguf.header import GgufError

    try:
        if file:
            parts = parts_of(file, [path.name for path in folder.iterdir()])
        else:
            parts = pick(_gguf_files(folder), tag)
        return derived_folder([folder / name for name in parts], _gguf_cache())
    except (GgufError, LookupError, OSError) as error:
        raise _refusal(source, first_line(error)) from None


def _gguf_cache() -> Path:
    with contextlib.suppress(OSError):
        if os.access(cache := cached_assets_path("tokenline", "gguf", "folders"), os.W_OK):
            return cache
    return _temporary_folder()  # a container's home may be read-only


def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tokenline-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _refusal(source: str, reason: str) -> StartupError:
    return StartupError(f"TOKENLINE_MODEL={shown(source, 200)} cannot be served: {reason}")


def _check_kind(source: str, folder: Path, names: list[str]) -> None:
    if reason := repository.why_not_a_language_model(folder, names):
        raise _refusal(source, reason)


def _without_byte_order_marks(folder: Path) -> Path:
    """transformers cannot read JSON that Notepad saved, so such a folder gets a clean stand-in."""
    marked = {path for path in folder.glob("*.json") if path.is_file() and _has_mark(path)}
    if not marked:
        return folder
    clean = _temporary_folder()
    for path in folder.iterdir():
        if path in marked:
            data = path.read_bytes()
            text = data.decode(json.detect_encoding(data), errors="replace")
            (clean / path.name).write_text(text, encoding="utf-8")
        else:
            (clean / path.name).symlink_to(path)
    return clean


def _has_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def _download(source: str, name: str, revision: str | None, tag: str) -> Path:
    try:
        return _snapshot(source, name, revision, tag)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"TOKENLINE_MODEL={shown(source, 200)} is not a folder, and did not download: "
            f"{hub_refusal(error) or first_line(error)}"
        ) from error


def _snapshot(source: str, name: str, revision: str | None, tag: str) -> Path:
    try:
        listing = HfApi().model_info(name, revision=revision, timeout=10)
    except RevisionNotFoundError:
        raise
    except Exception as unreachable:
        try:
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)
            )
        except Exception:
            raise unreachable from None
    names = [file.rfilename for file in listing.siblings or ()]
    if tag:
        return download_files(name, _pick(source, names, tag), revision)
    # The small files say whether this is a language model, and which weights are its own.
    folder = download_files(name, repository.small_files(names) or names[:1], revision)
    if _is_only_gguf(folder, names):
        return download_files(name, _pick(source, names, None), folder.name)
    _check_kind(source, folder, names)
    if not (weights := repository.weight_files(folder, names)):
        raise FileNotFoundError(repository.NO_WEIGHTS)
    return download_files(name, weights, folder.name)  # the same commit, if the branch has moved


def _pick(source: str, names: list[str], tag: str | None) -> list[str]:
    try:
        return pick(names, tag)
    except LookupError as error:
        raise _refusal(source, str(error)) from None
