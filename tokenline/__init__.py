"""Serve a language model and its LoRA adapters as an exact, fast stream.

Each name is imported on first use, so a program that only needs the client loads no model code.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenline.client.http import AsyncClient, Client
    from tokenline.client.reader import BrokenStreamError, TransportError
    from tokenline.client.types import Event, Reply, Start
    from tokenline.errors import StartupError, TokenlineError
    from tokenline.events import Delta, Done
    from tokenline.llm import LLM

__all__ = [
    "LLM",
    "AsyncClient",
    "BrokenStreamError",
    "Client",
    "Delta",
    "Done",
    "Event",
    "Reply",
    "Start",
    "StartupError",
    "TokenlineError",
    "TransportError",
]

_HOMES = {
    "client.http": ("AsyncClient", "Client"),
    "client.reader": ("BrokenStreamError", "TransportError"),
    "client.types": ("Event", "Reply", "Start"),
    "errors": ("StartupError", "TokenlineError"),
    "events": ("Delta", "Done"),
    "llm": ("LLM",),
}


def _make_way_for_bento() -> None:
    """Let a bento import its own copy of this package, which may be of another version.

    BentoML tries the tag `tokenline:latest` as a module and an attribute before it looks for a
    bento. That imports the installed package, which would then be mixed with the bento's files.
    """
    if not any(name.startswith(f"{__name__}.") for name in sys.modules):
        sys.modules.pop(__name__, None)


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        if sys._getframe(1).f_globals.get("__name__") == "bentoml._internal.service.loader":
            _make_way_for_bento()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
