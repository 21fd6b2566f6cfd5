"""A batch's output. It only grows, and it is the only record of which lines are done."""

import codecs
import fcntl
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tokenline.api.replies import dump
from tokenline.batch import BatchError
from tokenline.batch.disk_map import DiskMap
from tokenline.batch.input_file import ID_PREFIX, InputLine, read_lines

_RESULT_START = f'{{"id":"{ID_PREFIX}'.encode()
_HEAD_BYTES = 4096


class OutputFile:
    """Appends the results of one input to a file, and keeps other runs out until `close`.

    Raises `BatchError`, and leaves the file as it is, if it holds anything but such results.
    """

    def __init__(self, path: Path, input_path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"the output {path} must be a regular file, so that it can be resumed")
        if path.exists() and path.samefile(input_path):
            raise BatchError(f"the output {path} is the input; name another file")
        self.num_results = 0
        self.num_errors = 0
        self._path = path
        self._input_path = input_path
        self._file = path.open("ab", buffering=0)
        self._earlier_results = DiskMap()  # from the id of each to its line number in this file
        try:
            self._lock()
            self._resume()
        except BaseException:
            self.close()
            raise

    def was_answered(self, line: InputLine) -> bool:
        """Whether an earlier run wrote this line's result."""
        return self._earlier_results.get(line.id) is not None

    def append(self, result: dict[str, Any]) -> None:
        """Write a result with no buffer, so that a kill can tear only the one being written."""
        self._write(f"{dump(result)}\n".encode())
        self._count(result)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._earlier_results.close()
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another run is writing the output {self._path}") from None

    def _resume(self) -> None:
        """Index the earlier results, check them against the input, and drop a torn last line."""
        last_line = b"\n"
        is_torn = False
        for number, last_line in self._lines():
            content = last_line.removeprefix(codecs.BOM_UTF8).strip()
            if result := _parse_result(content):
                if first := self._earlier_results.get(result["id"]):
                    raise self._refusal(f"its line {number} repeats its line {first}")
                self._earlier_results.put(result["id"], number)
                self._count(result)
            elif content:
                is_ours = _RESULT_START.startswith(content[: len(_RESULT_START)])
                is_torn = is_ours and not last_line.endswith(b"\n")
                if not is_torn:
                    raise self._foreign_line(number)
        self._check_against_input()
        if is_torn:
            self._file.truncate(self._size_bytes() - len(last_line))
        elif not last_line.endswith(b"\n"):
            self._write(b"\n")

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_HEAD_BYTES), b""), 1):
                if len(line) == _HEAD_BYTES and not line.endswith(b"\n"):
                    if ID_PREFIX.encode() not in line:  # a line of another file may never end
                        raise self._foreign_line(number)
                    line += file.readline()
                yield number, line

    def _check_against_input(self) -> None:
        num_unmatched = self.num_results
        with closing(read_lines(self._input_path)) as lines:
            while num_unmatched and (line := next(lines, None)):
                num_unmatched -= self.was_answered(line)
        if num_unmatched:
            raise self._refusal(
                f"{num_unmatched:,} of its results answer no line of {self._input_path}"
            )

    def _foreign_line(self, number: int) -> BatchError:
        return self._refusal(f"its line {number} is not a result of tokenline batch")

    def _refusal(self, reason: str) -> BatchError:
        return BatchError(f"cannot resume the output {self._path}: {reason}; name another file")

    def _write(self, data: bytes) -> None:
        size_before = self._size_bytes()
        try:
            while data:  # a disk that is nearly full takes only a part
                data = data[self._file.write(data) :]
        except OSError as error:
            self._file.truncate(size_before)
            raise BatchError(f"cannot write the output {self._path}: {error.strerror}") from None

    def _size_bytes(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def _count(self, result: dict[str, Any]) -> None:
        self.num_results += 1
        self.num_errors += result.get("error") is not None


def _parse_result(content: bytes) -> dict[str, Any] | None:
    try:
        result = from_json(content)
    except ValueError:
        return None
    is_result = isinstance(result, dict) and str(result.get("id")).startswith(ID_PREFIX)
    return result if is_result else None
