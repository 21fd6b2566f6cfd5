"""The signature of a thinking block. Nothing is verified: it only carries omitted reasoning."""

import base64
import contextlib

_PREFIX = "tokenline.1."  # the format's version


def signature(omitted: str = "") -> str:
    """Make a signature that carries the omitted reasoning.

    Never empty, as some clients drop an unsigned block from the history.
    """
    return _PREFIX + base64.b64encode(omitted.encode()).decode()


def omitted_reasoning(signature: str) -> str:
    """Return the reasoning in a signature, or nothing if another server signed the block."""
    if signature.startswith(_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    return ""
