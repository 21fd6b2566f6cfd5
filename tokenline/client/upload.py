"""A PEFT folder as the body of a push: a tar that is made as it is sent."""

import asyncio
import os
import tarfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from tokenline.errors import AdapterError, shown

ProgressCallback = Callable[[int, int], object]  # bytes sent, and bytes in all
CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first that exists is sent
# The other files that the server reads. A trainer's checkpoints and optimizer state are not sent.
TOKENIZER_PATTERNS = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.*",
    "tokenizer_config.json",
    "vocab.*",
)
_CHUNK_BYTES = 1 << 20
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class FolderTar:
    """Streams an adapter's files as a tar, whose size is known before any file is read.

    Links are followed, because the hub's cache is made of them.
    """

    def __init__(self, folder: Path, progress: ProgressCallback | None) -> None:
        self._progress = progress
        self._files: list[tuple[Path, os.stat_result, bytes]] = []
        self.size_bytes = len(_END_OF_ARCHIVE)
        try:
            for path in _adapter_files(folder):
                stat = path.stat()
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size = stat.st_size
                header = member.tobuf()
                self._files.append((path, stat, header))
                self.size_bytes += len(header) + member.size + len(_padding(member.size))
        except OSError as error:
            raise _unreadable(error) from None

    def chunks(self) -> Iterator[bytes]:
        sent_bytes = 0
        for chunk in self._read():
            yield chunk
            sent_bytes += len(chunk)
            self._report(sent_bytes)

    async def async_chunks(self) -> AsyncIterator[bytes]:
        sent_bytes, chunks = 0, self._read()
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            yield chunk
            sent_bytes += len(chunk)
            self._report(sent_bytes)

    def _report(self, sent_bytes: int) -> None:
        if self._progress:
            self._progress(sent_bytes, self.size_bytes)

    def _read(self) -> Iterator[bytes]:
        """Yield the tar's bytes. An error ends the body early, so the server keeps none of it."""
        try:
            for path, stat, header in self._files:
                yield header
                with path.open("rb") as file:
                    for start in range(0, stat.st_size, _CHUNK_BYTES):
                        yield file.read(min(_CHUNK_BYTES, stat.st_size - start))
                yield _padding(stat.st_size)
            for path, before, _ in self._files:
                now = path.stat()
                if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                    raise AdapterError(f"{shown(path.name)} changed while it was being sent")
        except OSError as error:
            raise _unreadable(error) from None
        yield _END_OF_ARCHIVE


def _adapter_files(folder: Path) -> list[Path]:
    if not (folder / CONFIG_FILE).is_file():
        fault = f"has no {CONFIG_FILE}" if folder.is_dir() else "is not a folder"
        raise AdapterError(f"{shown(str(folder), 300)} {fault}")
    weights = [folder / name for name in WEIGHT_FILES if (folder / name).exists()][:1]
    others = [path for pattern in TOKENIZER_PATTERNS for path in sorted(folder.glob(pattern))]
    return [folder / CONFIG_FILE, *weights, *filter(Path.is_file, others)]


def _padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % tarfile.BLOCKSIZE)


def _unreadable(error: OSError) -> AdapterError:
    return AdapterError(f"cannot read {shown(error.filename, 300)}: {error.strerror}")
