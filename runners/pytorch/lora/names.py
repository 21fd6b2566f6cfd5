"""An adapter's tensors under a graph's names, without those that the graph has no use for."""

import dataclasses
from typing import TYPE_CHECKING

from tokenline.contract import Adapter

from ...naming import Naming
from .. import ops
from ..graph import Graph

if TYPE_CHECKING:
    from ..checkpoints import Checkpoint

# What stands beside the decoder in the covered families' multimodal classes.
_TOWERS = (
    "model.audio_tower",
    "model.embed_audio",
    "model.embed_vision",
    "model.multi_modal_projector",
    "model.vision_tower",
    "model.visual",
)


def with_graph_names(adapter: Adapter, graph: Graph, checkpoint: "Checkpoint") -> Adapter:
    """Rename an adapter's tensors. A name that fits nothing stays, for `fit` to refuse."""
    modules = {name.rpartition(".")[0] for name in graph.tensors}
    experts = tuple(f"{op.name}." for op in graph.all(ops.Experts))

    def is_unread(name: str) -> bool:
        """Find a stored tensor that nothing uses, like the k_proj of a layer that shares keys."""
        is_read = name in graph.tensors or name.startswith(experts)
        return name in checkpoint.stored_names and not is_read

    def has_module(name: str) -> bool:
        is_spare = name.startswith("model.layers.") and is_unread(f"{name}.weight")
        return name in modules or name.startswith(experts) or is_spare

    adapter = Naming(
        has_module=has_module,
        decoder="model",
        head=graph.head.name,
        is_multimodal=True,
        towers=_TOWERS,
        renamed=lambda name: name.replace(".block_sparse_moe.", ".mlp."),
    ).translate(adapter)
    return dataclasses.replace(
        adapter,
        loras={name: x for name, x in adapter.loras.items() if not is_unread(f"{name}.weight")},
        parameters={name: x for name, x in adapter.parameters.items() if not is_unread(name)},
    )
