"""Turns the `MODEL` setting into a folder on this machine."""

import atexit
import glob
import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import RevisionNotFoundError

from tokenline import repository
from tokenline.errors import StartupError, first_line, hub_refusal, shown


def model_folder(source: str) -> Path:
    """`source` itself if it is a folder; otherwise `hub id[@revision]`, which is downloaded."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if folder.exists() or source.startswith((".", "/", "~")):
            raise StartupError(f"TOKENLINE_MODEL={shown(source, 200)} is not a folder")
        folder = _download(source)
    _check_kind(source, folder, repository.list_files(folder))
    return _without_byte_order_marks(folder.resolve())


def model_files(folder: Path) -> list[str]:
    """The files that serving reads, relative to `folder`: no optimizer state, no other format."""
    names = repository.list_files(folder)
    if not (weights := repository.weight_files(folder, names)):
        raise StartupError(f"the model cannot be stored: {repository.NO_WEIGHTS}")
    return [*repository.small_files(names), *weights]


def _check_kind(source: str, folder: Path, names: list[str]) -> None:
    if reason := repository.why_not_a_language_model(folder, names):
        raise StartupError(f"TOKENLINE_MODEL={shown(source, 200)} cannot be served: {reason}")


def _without_byte_order_marks(folder: Path) -> Path:
    """transformers cannot read JSON that Notepad saved, so such a folder gets a clean stand-in."""
    marked = {path for path in folder.glob("*.json") if path.is_file() and _has_mark(path)}
    if not marked:
        return folder
    clean = Path(tempfile.mkdtemp(prefix="tokenline-model-"))
    atexit.register(shutil.rmtree, clean, ignore_errors=True)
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


def _download(source: str) -> Path:
    name, _, revision = source.partition("@")
    try:
        return _snapshot(source, name, revision or None)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"TOKENLINE_MODEL={shown(source, 200)} is not a folder, and did not download: "
            f"{hub_refusal(error) or first_line(error)}"
        ) from error


def _snapshot(source: str, name: str, revision: str | None) -> Path:
    def fetch(files: Iterable[str], revision: str | None, *, offline: bool = False) -> Path:
        patterns = [glob.escape(file) for file in files]
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    try:
        listing = HfApi().model_info(name, revision=revision, timeout=10)
    except RevisionNotFoundError:
        raise
    except Exception as unreachable:
        try:
            return fetch(["config.json"], revision, offline=True)
        except Exception:
            raise unreachable from None
    names = [file.rfilename for file in listing.siblings or ()]
    # The small files say whether this is a language model, and which weights are its own.
    folder = fetch(repository.small_files(names), revision)
    _check_kind(source, folder, names)
    if not (weights := repository.weight_files(folder, names)):
        raise FileNotFoundError(repository.NO_WEIGHTS)
    return fetch(weights, folder.name)  # the same commit, even if the branch has moved
