"""Writes the model folder for a GGUF, and reuses it until the GGUF changes."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenline.gguf.config import read_config
from tokenline.gguf.header import GgufError
from tokenline.gguf.model import GgufModel
from tokenline.gguf.tensors import index_tensors
from tokenline.gguf.tokenizer import GgufTokenizer
from tokenline.repository import GGUF_INDEX

_INDEX_VERSION = 1
# generation_config.json's names for the keys under `general.sampling`.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def derived_folder(parts: Sequence[Path], cache: Path) -> Path:
    """Return a folder in `cache` with a config, a tokenizer, a tensor index and links to parts."""
    folder = cache / _cache_key(parts)
    if (folder / GGUF_INDEX).is_file():
        return folder
    # Written aside, as another process may be starting on the same file.
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        _write(parts, staged)
        if not (folder / GGUF_INDEX).is_file():
            shutil.rmtree(folder, ignore_errors=True)
        try:
            staged.rename(folder)
        except OSError:
            if not (folder / GGUF_INDEX).is_file():
                raise
    return folder


def _cache_key(parts: Sequence[Path]) -> str:
    """Return a folder name that changes with the files, and with the code that reads them."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for path in parts:
        status = path.stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr((path.name, path.resolve(), status.st_size, times)).encode())
    return f"v{_INDEX_VERSION}-{digest.hexdigest()[:24]}"


def _write(parts: Sequence[Path], folder: Path) -> None:
    model = GgufModel(parts)
    config = read_config(model)
    tensors = index_tensors(model, config)
    tokenizer = GgufTokenizer(model)
    if max(tokenizer.end_ids, default=0) >= config["vocab_size"]:
        raise GgufError(f"it has {len(tokenizer)} tokens, and embeds only {config['vocab_size']}")
    ids = {
        "bos_token_id": tokenizer.special_ids.get("bos"),
        "eos_token_id": tokenizer.end_ids or None,
        "pad_token_id": None,
    }
    names = [path.name for path in parts]
    files = {
        "config.json": config | ids,
        "generation_config.json": _sampling_defaults(model) | ids,
        "tokenizer_config.json": tokenizer.config(),
        GGUF_INDEX: {"version": _INDEX_VERSION, "parts": names, "tensors": tensors},
    }
    (folder / "tokenizer.json").write_text(tokenizer.build().to_str(), "utf-8")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    for path in parts:
        (folder / path.name).symlink_to(path.resolve())


def _sampling_defaults(model: GgufModel) -> dict[str, Any]:
    return {
        name: model.require(f"general.sampling.{key}", int if key == "top_k" else float)
        for key, name in _SAMPLING.items()
        if f"general.sampling.{key}" in model
    }
