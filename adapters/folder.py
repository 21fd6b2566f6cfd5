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
from typing import NamedTuple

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

# For the error about a folder with no adapter config: what these files show it to be.
_OTHER_KINDS = {
    "adapters.safetensors": "an mlx-lm adapter",
    "pytorch_lora_weights.*": "a diffusers LoRA",
    "config.json": "a whole model",
    "*.gguf": "in GGUF format",
}


class FileStat(NamedTuple):
    """The fields of `stat` that change when a file is written or replaced."""

    size_bytes: int
    mtime_ns: int
    ctime_ns: int
    inode: int


Stamp = Mapping[str, FileStat]  # by path in the folder
Files = Mapping[str, bytes]  # by path in the folder


@dataclass(frozen=True)
class AdapterContents:
    """An adapter that has been read and checked, with the tokenizer files that came with it."""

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
    """Return a value that changes whenever an adapter's files do, without opening any of them."""
    try:
        names = _FILES.intersection(os.listdir(folder))  # noqa: PTH208
        names.update(path.relative_to(folder).as_posix() for path in folder.glob(NAMED_TEMPLATES))
    except OSError as error:
        raise AdapterError(f"its folder cannot be read: {error.strerror}") from error
    stamp = {}
    for name in names:
        try:
            status = (folder / name).stat()
        except OSError:  # just removed, or a link to nowhere
            continue
        if stat.S_ISREG(status.st_mode):
            stamp[name] = FileStat(
                status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            )
    return stamp


def read_folder(folder: Path, max_bytes: int | None = None) -> AdapterContents:
    """Read and check an adapter. If I/O fails, the `AdapterError`'s cause is an `OSError`."""
    files, stamp = copy_folder(folder, max_bytes)
    return replace(parse_files(files), stamp=stamp)


def copy_folder(folder: Path, max_bytes: int | None) -> tuple[Files, Stamp]:
    """Copy an adapter's files into memory, and fail if they change meanwhile."""
    stamp = stamp_folder(folder)
    if CONFIG_FILE not in stamp:
        raise _no_config(path.name for path in folder.glob("*"))
    sizes = {name: file.size_bytes for name, file in stamp.items()}
    files = read_files(sizes, partial(_read, folder), max_bytes)
    if stamp_folder(folder) != stamp:
        raise AdapterError("its files changed while they were being read")
    return files, stamp


def read_files(
    sizes: Mapping[str, int], read: Callable[[str], bytes], max_bytes: int | None
) -> Files:
    """Read just the files that make up the adapter. `sizes` lists a folder, a tar or a bucket."""
    if CONFIG_FILE not in sizes:
        raise _no_config(sizes)
    if sizes[CONFIG_FILE] > _MAX_CONFIG_BYTES:
        raise AdapterError(f"its {CONFIG_FILE} is larger than {_MAX_CONFIG_BYTES} bytes")
    config = read(CONFIG_FILE)
    if (weights := next((name for name in WEIGHT_FILES if name in sizes), None)) is None:
        parse_config(config)  # its error may name the library that saved the folder
        raise AdapterError(f"its folder has no {' or '.join(WEIGHT_FILES)}")
    names = [weights, *filter(_is_tokenizer_file, sizes)]
    if max_bytes is not None:
        check_size(sum(sizes[name] for name in names), max_bytes)
    return {CONFIG_FILE: config} | {name: read(name) for name in names}


def parse_files(files: Files) -> AdapterContents:
    config = parse_config(files[CONFIG_FILE])
    weights = next(name for name in WEIGHT_FILES if name in files)
    tokenizer_files = {name: files[name] for name in sorted(files) if _is_tokenizer_file(name)}
    tokenizer_digest = digest_tokenizer(tokenizer_files)
    try:
        adapter = assemble(config, parse_tensors(weights, files[weights]), tokenizer_digest)
    except re.error as error:
        raise AdapterError(f"its config has a pattern that cannot be used: {error}") from None
    return AdapterContents(adapter, tokenizer_files, tokenizer_digest, stamp={})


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


# The digests of tokenizers that have been parsed, so that none is parsed twice.
# Trainers put the same tokenizer beside every adapter, and parsing it holds the GIL for long.
_checked_tokenizers: set[str] = set()


def digest_tokenizer(files: Mapping[str, bytes]) -> str:
    """Check that a tokenizer's JSON files parse, and return a digest of all its files."""
    if not files:
        return ""
    hashed = hashlib.sha256()
    for name, data in files.items():
        hashed.update(f"{name} {len(data)} ".encode())
        hashed.update(data)
    digest = hashed.hexdigest()
    if digest not in _checked_tokenizers:
        for name, data in files.items():
            if name.endswith(".json"):
                parse_json(name, data)
        _checked_tokenizers.add(digest)
    return digest
