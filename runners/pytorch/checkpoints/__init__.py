"""Reads the weights of a graph from a model's files, whatever their layout there."""

from .checkpoint import Checkpoint

__all__ = ["Checkpoint"]
