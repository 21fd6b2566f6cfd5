"""Adapters on a transformers model, with a different one for each row of a batch."""

from .layers import LoraLayers, Segments

__all__ = ["LoraLayers", "Segments"]
