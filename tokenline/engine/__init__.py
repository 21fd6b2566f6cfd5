"""From a `Request` to its events: the layer between the API and the text layer and runner."""

from tokenline.engine.engine import Engine

__all__ = ["Engine"]
