"""Turns the `MODEL` setting into a folder on this machine."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from tokenline.errors import StartupError, first_line, shown

_SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*.spm",
    "*.jinja",
    "*.py",
]
_OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "consolidated*"]


def model_folder(source: str) -> Path:
    """`source` itself if it is a folder; otherwise a hub id, downloaded with a progress bar."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if folder.exists() or source.startswith((".", "/", "~")):
            raise StartupError(f"TOKENLINE_MODEL={shown(source, 200)} is not a folder")
        folder = _download(source)
    if not (folder / "config.json").is_file():
        hint = ": it is an adapter" if (folder / "adapter_config.json").is_file() else ""
        raise StartupError(f"TOKENLINE_MODEL={shown(source, 200)} has no config.json{hint}")
    return _without_byte_order_marks(folder.resolve())


def model_files(folder: Path) -> list[str]:
    """The files that serving reads, relative to `folder`: no optimizer state, no other format."""
    weights = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    if not weights:
        raise StartupError("the model has no *.safetensors or pytorch_model*.bin")
    patterns = [*_SMALL_FILES, "additional_chat_templates/*.jinja"]
    found = {*weights, *(path for pattern in patterns for path in folder.glob(pattern))}
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]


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


def _download(name: str) -> Path:
    try:
        try:
            files = [file.rfilename for file in HfApi().model_info(name, timeout=10).siblings or ()]
        except Exception as unreachable:
            return _cached(name, unreachable)
        # Many repositories hold the same weights in several formats: take one.
        has_safetensors = any(file.endswith(".safetensors") for file in files)
        return _snapshot(name, "*.safetensors" if has_safetensors else "pytorch_model*.bin")
    except Exception as error:
        raise StartupError(
            f"TOKENLINE_MODEL={shown(name, 200)} is not a folder, and did not download: "
            f"{first_line(error)}"
        ) from error


def _snapshot(name: str, weights: str) -> Path:
    patterns = [*_SMALL_FILES, weights]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))


def _cached(name: str, unreachable: Exception) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=["config.json"], local_files_only=True))
    except Exception:
        raise unreachable from None
