"""Tells when a folder's files are no longer being written.

A downloader may give a file its full size first. Half written, it parses as weights and zeros.
"""

import time

from .folder import Stamp

STILL_SECONDS = 2.0


class Clock:
    """Times how long one folder has gone unchanged."""

    def __init__(self) -> None:
        self._stamp: Stamp | None = None
        self._seen_at = 0.0

    def is_still(self, stamp: Stamp) -> bool:
        """By the files' own times; or, as a file server's clock may be ahead, by what was seen."""
        if stamp != self._stamp:
            self._stamp, self._seen_at = stamp, time.monotonic()
        written_at = max((facts[1] for facts in stamp.values()), default=0) / 1e9
        return max(time.time() - written_at, time.monotonic() - self._seen_at) >= STILL_SECONDS
