"""Turns a setting that names a model into a folder on this machine, downloading it if need be."""

import atexit
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, cached_assets_path, hf_hub_download, snapshot_download
from huggingface_hub.errors import RevisionNotFoundError

from tokenline import repository
from tokenline.errors import StartupError, first_line, hub_refusal, shown
from tokenline.gguf.file_names import is_gguf, parts_of, pick

PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Role:
    """What a model is wanted for: the variable that names it, and what it has to be."""

    variable: str
    why_not: Callable[[Path, Collection[str]], str | None]  # given its folder and file names
    takes_gguf: bool = True


LANGUAGE_MODEL = Role("TOKENLINE_MODEL", repository.why_not_a_language_model)
DRAFT_MODEL = Role("TOKENLINE_DRAFT_MODEL", repository.why_not_a_language_model)


class _SourceError(Exception):
    """What is wrong with a source, as the rest of a sentence that begins with its variable."""


def model_folder(source: str, role: Role = LANGUAGE_MODEL) -> Path:
    """Return the folder of a model, or raise `StartupError`.

    `source` is a folder, a GGUF file, `folder:TAG` or `hub id[:TAG][@revision]`, where a tag picks
    one of several GGUFs. A GGUF gets a folder in the cache, with its config and tokenizer in
    transformers' format.
    """
    try:
        path, tag = _locate(source, role)
        if path.is_file():
            return _gguf_folder(path.parent, role, file=path.name)
        names = repository.list_files(path)
        if tag or _is_only_gguf(path, [*names, *_gguf_files(path)]):
            return _gguf_folder(path, role, tag=tag)
        _check_role(path, names, role)
        return _without_byte_order_marks(path.resolve())
    except _SourceError as error:
        raise StartupError(f"{role.variable}={shown(source, 200)} {error}") from error.__cause__


def model_files(folder: Path) -> list[str]:
    """The files that serving reads, relative to `folder`: no optimizer state, no other format."""
    names = repository.list_files(folder)
    if not (weights := repository.weight_files(folder, names)):
        raise StartupError(f"the model cannot be stored: {repository.NO_WEIGHTS}")
    return [*repository.small_files(names), *weights, *repository.module_files(folder, names)]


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


def _locate(source: str, role: Role) -> tuple[Path, str | None]:
    """Return a file or a folder, and the tag of the GGUF that is wanted from a folder."""
    if (path := Path(source).expanduser()).exists():
        if not (path.is_dir() or path.is_file()):
            raise _cannot_serve("it is not a folder or a GGUF file")
        return path, None
    place, _, tag = source.rpartition(":")
    if place and (path := Path(place).expanduser()).is_dir():
        return path, tag
    is_path = source.startswith((".", "/", "~"))
    # The name of a repository may end in .gguf, too.
    if is_path or (not place and is_gguf(source) and source.count("/") != 1):
        raise _SourceError("is not a folder or a file")
    tag, _, revision = tag.partition("@") if place else ("", "", "")
    name, _, revision_before_tag = (place or source).partition("@")
    try:
        return _download(name, revision or revision_before_tag or None, tag, role), tag
    except _SourceError:
        raise
    except Exception as error:
        cause = hub_refusal(error) or first_line(error)
        raise _SourceError(f"is not a folder, and did not download: {cause}") from error


def _download(name: str, revision: str | None, tag: str, role: Role) -> Path:
    """Fetch only the model's own files. If the hub cannot be reached, take them from its cache."""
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
        return download_files(name, _pick_gguf(names, tag, role), revision)
    # The small files say what kind of model this is, and which weights are its own.
    folder = download_files(name, repository.small_files(names) or names[:1], revision)
    commit = folder.name  # the rest must come from the same one, even if the branch has moved
    if _is_only_gguf(folder, names):
        return download_files(name, _pick_gguf(names, None, role), commit)
    _check_role(folder, names, role)
    if not (weights := repository.weight_files(folder, names)):
        raise FileNotFoundError(repository.NO_WEIGHTS)
    return download_files(name, [*weights, *repository.module_files(folder, names)], commit)


def _check_role(folder: Path, names: list[str], role: Role) -> None:
    if reason := role.why_not(folder, names):
        raise _cannot_serve(reason)


def _cannot_serve(reason: str) -> _SourceError:
    return _SourceError(f"cannot be served: {reason}")


def _gguf_files(folder: Path) -> list[str]:
    """List a folder's GGUFs. Repositories keep the parts of a large model in a subfolder."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    found = (path for path in paths if is_gguf(path.name) and path.is_file())
    return [path.relative_to(folder).as_posix() for path in found]


def _is_only_gguf(folder: Path, names: list[str]) -> bool:
    return any(map(is_gguf, names)) and not repository.weight_files(folder, names)


def _check_takes_gguf(role: Role) -> None:
    if not role.takes_gguf:
        raise _cannot_serve(repository.NO_POOLING_GGUF)


def _pick_gguf(names: list[str], tag: str | None, role: Role) -> list[str]:
    """Return the parts of the one GGUF that is meant."""
    _check_takes_gguf(role)
    try:
        return pick(names, tag)
    except LookupError as error:
        raise _cannot_serve(str(error)) from None


def _gguf_folder(
    folder: Path, role: Role, *, file: str | None = None, tag: str | None = None
) -> Path:
    """Return the cached folder of the GGUF that is named by `file`, or else picked by `tag`."""
    _check_takes_gguf(role)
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
        raise _cannot_serve(first_line(error)) from None


def _gguf_cache() -> Path:
    with contextlib.suppress(OSError):
        if os.access(cache := cached_assets_path("tokenline", "gguf", "folders"), os.W_OK):
            return cache
    return _temporary_folder()  # a container's home may be read-only


def _temporary_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tokenline-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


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
