"""Reads and writes adapters as tar files. Members go to memory, and are never unpacked to disk."""

import asyncio
import io
import tarfile
import tempfile
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from tokenline.errors import AdapterError, TooLargeError, UnavailableError, shown

from .config import CONFIG_FILE
from .folder import Files, read_files

MAX_MEMBERS = 1024
MAX_HEADER_BYTES = 4 << 10  # for one member's long name and attributes
MAX_ALL_HEADERS_BYTES = 256 << 10
_WRITE_BYTES = 4 << 20
_COMPRESSED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd"}
_EXTENDED_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """Open a file that has no name on the disk, so even a killed process leaves nothing behind."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        message = f"the server cannot use its temporary folder: {error.strerror}"
        raise UnavailableError(message) from error


def check_upload_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise TooLargeError(
            f"the tar is over the limit of {max_bytes} bytes (TOKENLINE_MAX_ADAPTER_UPLOAD_BYTES)"
        )


async def spool(chunks: AsyncIterable[bytes], file: IO[bytes], max_bytes: int) -> None:
    """Write an upload to `file` without blocking the event loop."""
    size_bytes, pending = 0, bytearray()
    async for chunk in chunks:
        size_bytes += len(chunk)
        check_upload_size(size_bytes, max_bytes)
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(file.write, pending)
            pending = bytearray()
    await asyncio.to_thread(file.write, pending)


def write_tar(files: Files, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    file.seek(0)


def read_tar(file: IO[bytes], max_bytes: int) -> Files:
    """Read an adapter's files from a tar.

    If it holds several adapters, the least nested one counts: a trainer keeps its checkpoints in
    subfolders.
    """
    members = _list_members(file)
    folders = sorted(
        (path.parent for path in members if path.name == CONFIG_FILE), key=lambda p: len(p.parts)
    )
    if len(folders) > 1 and len(folders[0].parts) == len(folders[1].parts):
        first, second = (shown(str(folder)) for folder in folders[:2])
        raise AdapterError(f"its tar holds several adapters, such as {first} and {second}")
    root = folders[0] if folders else PurePosixPath()
    inside = {
        str(path.relative_to(root)): member
        for path, member in members.items()
        if path.is_relative_to(root)
    }

    def read(name: str) -> bytes:
        file.seek(inside[name].offset_data)
        return file.read(inside[name].size)

    return read_files({name: member.size for name, member in inside.items()}, read, max_bytes)


def _list_members(file: IO[bytes]) -> dict[PurePosixPath, tarfile.TarInfo]:
    """Check the whole tar, and return its regular files by path."""
    file.seek(0)
    start = file.read(4)
    for magic, kind in _COMPRESSED.items():
        if start.startswith(magic):
            raise AdapterError(f"it is compressed with {kind}: send a plain tar")
    file.seek(0)
    members = {}
    try:
        with _Tar(fileobj=file, tarinfo=_Member) as tar:
            for count, member in enumerate(tar, 1):
                if count > MAX_MEMBERS:
                    raise AdapterError(f"its tar has more than {MAX_MEMBERS} members")
                path = _checked_path(member)
                if member.isfile():
                    members[path] = member
            file.seek(tar.offset)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        raise AdapterError("its tar is cut short or damaged, or is no tar") from None
    # tarfile takes a cut between two members for the end, but a real end is a block of zeros.
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise AdapterError("its tar is cut short or damaged")
    return members


def _checked_path(member: tarfile.TarInfo) -> PurePosixPath:
    path = PurePosixPath(member.name)
    if path.is_absolute() or ".." in member.name.replace("\\", "/").split("/"):
        raise AdapterError(f"its tar has a path that leaves the folder: {shown(member.name)}")
    if member.issym() or member.islnk():
        raise AdapterError(
            f"its tar has a link, {shown(member.name)}: pack the files themselves, as `tar -h` does"
        )
    if not (member.isfile() or member.isdir()):
        raise AdapterError(f"its tar has {shown(member.name)}, which is no plain file or folder")
    return path


class _Tar(tarfile.TarFile):
    """A tar that counts the bytes of its extended headers, for `_Member`."""

    header_bytes = 0


class _Member(tarfile.TarInfo):
    """Checks a header's size before tarfile, which would read and parse one of any size."""

    def _proc_member(self, tar: "_Tar") -> Any:
        if self.type in _EXTENDED_HEADERS:
            tar.header_bytes += max(self.size, 128)
            if not 0 <= self.size <= MAX_HEADER_BYTES or tar.header_bytes > MAX_ALL_HEADERS_BYTES:
                raise AdapterError("its tar has names or attributes that are too long")
        if self.type == tarfile.GNUTYPE_SPARSE:
            self._refuse_sparse()
        member = super()._proc_member(tar)  # type: ignore[misc]
        if member.size < 0:  # tarfile would go backwards
            raise tarfile.ReadError
        return member

    def _refuse_sparse(self, *_: object) -> None:
        raise AdapterError("its tar has a sparse file: pack it without `--sparse`")

    _proc_gnusparse_00 = _proc_gnusparse_01 = _proc_gnusparse_10 = _refuse_sparse
