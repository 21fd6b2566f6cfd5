"""Adapters, with a different one for each row of a batch: on a graph, or on transformers' modules.

`fit.py` has the rules, for both. Importing this loads none of transformers' model code.
"""

from .graph import fit_graph
from .layers import LoraLayers, Segments
from .patch import Patch, size_bytes

__all__ = ["LoraLayers", "Patch", "Segments", "fit_graph", "size_bytes"]
