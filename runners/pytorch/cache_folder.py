"""Where the runner keeps what it has worked out at one start, for the next."""

import hashlib
import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    # `Path.expanduser` would raise for a user with no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / name  # noqa: PTH111


def weights_identity(folder: Path) -> str:
    """A key that changes whenever a file of weights does. It reads only sizes and times."""
    files = (path for path in folder.iterdir() if path.suffix in (".safetensors", ".gguf"))
    facts = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return hashlib.sha256(repr(sorted(facts)).encode()).hexdigest()[:24]
