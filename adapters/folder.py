"""Reading a folder that peft saved. Everything here blocks, and no message holds a path.

Files are copied into memory, never mapped, so nothing that happens to them later can reach an
adapter. A folder is accepted only if its files parse whole and did not change during the read.
"""

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenline.contract import Adapter
from tokenline.errors import AdapterError

from .assemble import assemble, tensors_of
from .config import CONFIG_FILE, parse_config, parse_json
from .tensors import WEIGHT_FILES, parse_tensors

GENERATION_CONFIG = "generation_config.json"
# What the text layer reads.
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    GENERATION_CONFIG,
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_FILES = {CONFIG_FILE, *WEIGHT_FILES, *TOKENIZER_FILES}
_MAX_CONFIG_BYTES = 4 << 20

# What a folder is, if it has no config of peft's but such a file.
_OTHER_KINDS = {
    "adapters.safetensors": "an mlx-lm adapter",
    "pytorch_lora_weights.*": "a diffusers LoRA",
    "config.json": "a whole model",
    "*.gguf": "in GGUF format",
}

# By file: its size, its time of writing in nanoseconds, then whatever else a write changes.
Stamp = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Contents:
    adapter: Adapter
    tokenizer_files: Mapping[str, bytes]
    tokenizer_digest: str  # empty when there are no such files
    stamp: Stamp

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self.adapter)) + self.tokenizer_bytes

    @property
    def tokenizer_bytes(self) -> int:
        return sum(map(len, self.tokenizer_files.values()))


def stamp_folder(folder: Path) -> Stamp:
    """A value that changes whenever an adapter's files do. It opens none of them."""
    try:
        names = _FILES.intersection(os.listdir(folder))  # noqa: PTH208
        names.update(path.relative_to(folder).as_posix() for path in folder.glob(NAMED_TEMPLATES))
    except OSError as error:
        raise AdapterError(f"its folder cannot be read: {error.strerror}") from error
    stamp = {}
    for name in names:
        try:
            facts = (folder / name).stat()
        except OSError:  # just removed, or a link to nowhere
            continue
        if stat.S_ISREG(facts.st_mode):
            stamp[name] = (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino)
    return stamp


def read_folder(folder: Path, max_bytes: int | None = None) -> Contents:
    """Raise `AdapterError` for what cannot be served. Its cause is an `OSError` if I/O failed."""
    stamp = stamp_folder(folder)
    weights = next((name for name in WEIGHT_FILES if name in stamp), None)
    if CONFIG_FILE not in stamp:
        kind = next((kind for file, kind in _OTHER_KINDS.items() if any(folder.glob(file))), None)
        hint = f": it is {kind}, not an adapter that peft saved" if kind else ""
        raise AdapterError(f"its folder has no {CONFIG_FILE}{hint}")
    if stamp[CONFIG_FILE][0] > _MAX_CONFIG_BYTES:
        raise AdapterError(f"its {CONFIG_FILE} is larger than {_MAX_CONFIG_BYTES} bytes")
    config = parse_config(_read(folder, CONFIG_FILE))
    if weights is None:
        raise AdapterError(f"its folder has no {' or '.join(WEIGHT_FILES)}")
    names = sorted(stamp.keys() - {CONFIG_FILE, *WEIGHT_FILES})
    if max_bytes is not None:
        check_size(sum(stamp[name][0] for name in (weights, *names)), max_bytes)

    data, tokenizer_files = _read(folder, weights), {name: _read(folder, name) for name in names}
    if stamp_folder(folder) != stamp:
        raise AdapterError("its files changed while they were being read")
    tokenizer_digest = check_tokenizer(tokenizer_files)
    try:
        adapter = assemble(config, parse_tensors(weights, data), tokenizer_digest)
    except re.error as error:
        raise AdapterError(f"its config has a pattern that cannot be used: {error}") from None
    return Contents(adapter, tokenizer_files, tokenizer_digest, stamp)


def check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise AdapterError(
            f"it needs {size_bytes} bytes, and TOKENLINE_ADAPTER_CACHE_BYTES is {max_bytes}"
        )


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise AdapterError(f"its {name} cannot be read: {error.strerror}") from error


# Trainers put the same tokenizer beside every adapter, and parsing it holds the GIL for long.
_whole_tokenizers: set[str] = set()


def check_tokenizer(files: Mapping[str, bytes]) -> str:
    """Return the files' digest, once their JSON is known to be whole."""
    if not files:
        return ""
    hashed = hashlib.sha256()
    for name, data in files.items():
        hashed.update(f"{name} {len(data)} ".encode())
        hashed.update(data)
    digest = hashed.hexdigest()
    if digest not in _whole_tokenizers:
        for name, data in files.items():
            if name.endswith(".json"):
                parse_json(name, data)
        _whole_tokenizers.add(digest)
    return digest
