"""Reading a folder that peft saved. Everything here blocks, and no message holds a path.

Files are copied into memory, never mapped, so nothing that happens to them later can reach an
adapter. A folder is accepted only if its files parse whole and did not change during the read.
"""

import fnmatch
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
TEMPLATE_FOLDER = "additional_chat_templates"
NAMED_TEMPLATES = f"{TEMPLATE_FOLDER}/*.jinja"
# macOS's tar puts a hidden "._" file beside each real one.
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/(?!\.)[^/\0]{{1,200}}\.jinja")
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
Files = Mapping[str, bytes]  # by path in the folder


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
    files, stamp = copy_folder(folder, max_bytes)
    return replace(parse_files(files), stamp=stamp)


def copy_folder(folder: Path, max_bytes: int | None) -> tuple[Files, Stamp]:
    stamp = stamp_folder(folder)
    if CONFIG_FILE not in stamp:
        raise _no_config(path.name for path in folder.glob("*"))
    sizes = {name: facts[0] for name, facts in stamp.items()}
    files = read_files(sizes, partial(_read, folder), max_bytes)
    if stamp_folder(folder) != stamp:
        raise AdapterError("its files changed while they were being read")
    return files, stamp


def read_files(
    sizes: Mapping[str, int], read: Callable[[str], bytes], max_bytes: int | None
) -> Files:
    """Of the files in a folder, a tar or a bucket, read those that make the adapter."""
    if CONFIG_FILE not in sizes:
        raise _no_config(sizes)
    if sizes[CONFIG_FILE] > _MAX_CONFIG_BYTES:
        raise AdapterError(f"its {CONFIG_FILE} is larger than {_MAX_CONFIG_BYTES} bytes")
    config = read(CONFIG_FILE)
    if (weights := next((name for name in WEIGHT_FILES if name in sizes), None)) is None:
        parse_config(config)  # which may tell what the folder is instead
        raise AdapterError(f"its folder has no {' or '.join(WEIGHT_FILES)}")
    names = [weights, *filter(_is_tokenizer_file, sizes)]
    if max_bytes is not None:
        check_size(sum(sizes[name] for name in names), max_bytes)
    return {CONFIG_FILE: config} | {name: read(name) for name in names}


def parse_files(files: Files) -> Contents:
    config = parse_config(files[CONFIG_FILE])
    weights = next(name for name in WEIGHT_FILES if name in files)
    tokenizer_files = {name: files[name] for name in sorted(files) if _is_tokenizer_file(name)}
    tokenizer_digest = check_tokenizer(tokenizer_files)
    try:
        adapter = assemble(config, parse_tensors(weights, files[weights]), tokenizer_digest)
    except re.error as error:
        raise AdapterError(f"its config has a pattern that cannot be used: {error}") from None
    return Contents(adapter, tokenizer_files, tokenizer_digest, stamp={})


def _is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or _NAMED_TEMPLATE.fullmatch(name) is not None


def _no_config(names: Iterable[str]) -> AdapterError:
    found = [name.rpartition("/")[2] for name in names]
    kind = next((kind for file, kind in _OTHER_KINDS.items() if fnmatch.filter(found, file)), None)
    hint = f": it is {kind}, not an adapter that peft saved" if kind else ""
    return AdapterError(f"its folder has no {CONFIG_FILE}{hint}")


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
