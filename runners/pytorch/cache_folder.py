"""Where the runner keeps what it has worked out at one start, for the next."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    # `Path.expanduser` would raise for a user with no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / name  # noqa: PTH111
