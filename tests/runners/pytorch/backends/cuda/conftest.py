"""These tests need Triton's interpreter, which is chosen before any kernel is imported."""

import os

if os.environ.get("TRITON_INTERPRET") != "1":
    collect_ignore_glob = ["test_*.py"]
