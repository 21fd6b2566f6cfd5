"""Serve a language model and its LoRA adapters as an exact, fast stream.

Each name is imported on first use, so a program that only needs the client loads no model code.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenline.client.http import AsyncClient, Client
    from tokenline.client.reader import BrokenStreamError, TransportError
    from tokenline.client.shapes import Event, Reply, Start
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
    "client.shapes": ("Event", "Reply", "Start"),
    "errors": ("StartupError", "TokenlineError"),
    "events": ("Delta", "Done"),
    "llm": ("LLM",),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
