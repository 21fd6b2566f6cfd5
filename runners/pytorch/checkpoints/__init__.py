"""Reads the weights of a graph from a model's files, whatever their layout there."""

from .checkpoint import Checkpoint, is_gguf
from .files import Weight

__all__ = ["Checkpoint", "Weight", "is_gguf"]
