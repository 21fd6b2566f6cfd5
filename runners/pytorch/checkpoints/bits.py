"""How many bits TOKENLINE_QUANTIZATION gives each tensor."""

from .. import ops
from ..graph import Graph
from .blocks import GGUF_TYPES, BlockType

# Errors in attention's values and in the MLP's last layer cost a model the most.
_SENSITIVE = ("v_proj", "down_proj")


def bits_by_tensor(graph: Graph, quantization: str) -> dict[str, int]:
    """Return the bits of each tensor that is to be quantized. Any other keeps its values."""

    def bits(module: str) -> int:
        if quantization == "int8":
            return 8
        return 5 if module.endswith(_SENSITIVE) else 4

    linears = (op for op in graph.all(ops.Linear) if op not in graph.routers)
    chosen = {f"{op.name}.weight": bits(op.name) for op in linears}
    for op in graph.all(ops.Experts):
        chosen |= {f"{op.name}.{part}": bits(part) for part in ("gate_up_proj", "down_proj")}
    # No later layer evens out the head's errors.
    return chosen | {f"{graph.head.name}.weight": 8}


def block_type_for(bits: int, inputs: int) -> BlockType | None:
    """Return the block type for rows of `inputs` weights, or None if no block divides them."""
    names = {4: ("Q4_K", "Q4_1"), 5: ("Q5_K", "Q5_1"), 8: ("Q8_0",)}[bits]
    return next((GGUF_TYPES[name] for name in names if inputs % GGUF_TYPES[name].inputs == 0), None)
