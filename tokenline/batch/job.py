"""A batch from end to end: read each line, have it answered, and append its result."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path

from tokenline.batch import BatchError
from tokenline.batch.input_file import InputLine, LineRequest, count_lines, read_lines
from tokenline.batch.output_file import OutputFile
from tokenline.batch.progress import ProgressReporter, describe_counts
from tokenline.batch.results import Outcome, result_line
from tokenline.batch.retries import RetryingSender
from tokenline.batch.service import Service
from tokenline.errors import first_line

MAX_OPEN_BYTES = 32 << 20  # of the bodies that wait for a reply; a larger one goes alone
LINES_PER_TURN = 256  # read between two turns of the event loop

OpenService = Callable[[], AbstractAsyncContextManager[Service]]


class BatchJob:
    """Answers the input's lines that have no result yet. `close` unlocks the output.

    Making one checks both files, which for a long output takes a while. Any fault that stops the
    run is a `BatchError`, and leaves the output fit to resume.
    """

    def __init__(self, input_path: Path, output_path: Path) -> None:
        self._input_path = input_path
        try:
            self._num_lines = count_lines(input_path)
            self._output = OutputFile(output_path, input_path)
        except (OSError, sqlite3.Error) as error:
            raise _storage_error(error) from None

    @property
    def counts(self) -> str:
        """How many lines are done, in words."""
        return describe_counts(self._output, self._num_lines)

    async def run(
        self,
        open_service: OpenService,
        concurrency: int,
        retry_seconds: float,
    ) -> str:
        """Answer all lines that are left, and return a summary. With none left, open nothing."""
        if self._output.num_results == self._num_lines:
            return self.counts
        async with open_service() as service:
            progress = ProgressReporter(self._output, self._num_lines)
            sender = RetryingSender(service, retry_seconds, progress.note_retry)
            try:
                async with asyncio.TaskGroup() as tasks:
                    showing = tasks.create_task(progress.show())
                    await self._answer_lines(tasks, sender, _RequestLimiter(concurrency))
                    showing.cancel()
                    self._output.sync()
            except ExceptionGroup as failures:
                if isinstance(first := failures.exceptions[0], OSError | sqlite3.Error):
                    raise _storage_error(first) from None
                raise first from None
            return progress.summary()

    def close(self) -> None:
        self._output.close()

    async def _answer_lines(
        self, tasks: asyncio.TaskGroup, sender: RetryingSender, limiter: "_RequestLimiter"
    ) -> None:
        async def answer(line: InputLine, request: LineRequest) -> None:
            self._output.append(result_line(line, await sender.send(request, line.number)))
            limiter.release(len(request.body))

        with closing(read_lines(self._input_path)) as lines:
            for index, line in enumerate(lines):
                if index % LINES_PER_TURN == 0:  # or a stretch of done lines would hold up Ctrl-C
                    await asyncio.sleep(0)
                if self._output.was_answered(line):
                    continue
                if isinstance(line.request, LineRequest):
                    await limiter.acquire(len(line.request.body))
                    tasks.create_task(answer(line, line.request))
                else:
                    self._output.append(result_line(line, Outcome(None, line.request)))
        await limiter.wait_until_empty()


class _RequestLimiter:
    """Limits the number and bytes of requests that await a reply. Only one task acquires."""

    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._num_requests = 0
        self._size_bytes = 0
        self._released = asyncio.Event()

    async def acquire(self, size_bytes: int) -> None:
        while self._num_requests and (
            self._num_requests == self._max_requests
            or self._size_bytes + size_bytes > MAX_OPEN_BYTES
        ):
            await self._wait_for_release()
        self._num_requests += 1
        self._size_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self._num_requests -= 1
        self._size_bytes -= size_bytes
        self._released.set()

    async def wait_until_empty(self) -> None:
        while self._num_requests:
            await self._wait_for_release()

    async def _wait_for_release(self) -> None:
        self._released.clear()
        await self._released.wait()


def _storage_error(error: OSError | sqlite3.Error) -> BatchError:
    if isinstance(error, sqlite3.Error):
        return BatchError(f"cannot keep a temporary index: {error}; TMPDIR names its folder")
    if error.filename:
        return BatchError(f"cannot open {error.filename}: {error.strerror}")
    return BatchError(f"cannot use the batch's files: {first_line(error)}")
