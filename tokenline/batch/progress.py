"""Tells how far a batch is, on standard error: a bar on a terminal, or else a line now and then."""

import asyncio
import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from tokenline.batch.output_file import OutputFile

REDRAW_SECONDS = 0.5
PLAIN_LINE_SECONDS = 30


class ProgressReporter:
    """Shows how many lines an output has. The speed counts from when this object is made."""

    def __init__(self, output: OutputFile, num_lines: int) -> None:
        self._output = output
        self._num_lines = num_lines
        self._num_at_start = output.num_results
        self._began = time.monotonic()
        self._retry_reason: str | None = None  # shown until another line is done
        self._num_at_retry = 0

    def note_retry(self, reason: str) -> None:
        self._retry_reason, self._num_at_retry = reason, self._output.num_results

    async def show(self) -> None:
        """Keep showing the progress, until cancelled."""
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        if console.is_interactive:
            with Live(console=console, auto_refresh=False, transient=True) as live:
                while True:
                    live.update(self._bar(), refresh=True)
                    await asyncio.sleep(REDRAW_SECONDS)
        while True:
            await asyncio.sleep(PLAIN_LINE_SECONDS)
            console.print(self._status(), soft_wrap=True)

    def summary(self) -> str:
        num_new = self._output.num_results - self._num_at_start
        seconds = time.monotonic() - self._began
        counts = describe_counts(self._output, self._num_lines)
        return f"{counts}; this run did {num_new:,} in {seconds:.2f} s"

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(self._num_lines, self._output.num_results, width=20)
        row.add_row(bar, self._status())
        return row

    def _status(self) -> str:
        num_done = self._output.num_results
        status = describe_counts(self._output, self._num_lines)
        if num_new := num_done - self._num_at_start:
            lines_per_second = num_new / (time.monotonic() - self._began)
            left = timedelta(seconds=round(max(self._num_lines - num_done, 0) / lines_per_second))
            status += f", {lines_per_second:,.2f} lines/s, {left} left"
        if self._retry_reason and num_done == self._num_at_retry:
            status += f"; retrying after {self._retry_reason[:200]!r}"
        return status


def describe_counts(output: OutputFile, num_lines: int) -> str:
    return f"{output.num_results:,} of {num_lines:,} lines done, {output.num_errors:,} with errors"
