"""The runner on vLLM's `AsyncLLM`. Importing it imports vLLM."""

from .runner import VllmRunner

__all__ = ["VllmRunner"]
