"""Operator fusion: turns a graph into calls, of which some do the work of several operations."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ... import ops
from ...graph import Graph
from ...ops import Op
from .weights import Projection


class AddAndNorm(NamedTuple):
    """A residual sum, and the norm that reads it."""

    norm: ops.Norm


class Gate(NamedTuple):
    """An activation, and its product with another result."""

    function: ops.Function


class FusedCall(NamedTuple):
    """One piece of work, the results that it takes and gives, and those it is the last to need."""

    work: Op | Projection | AddAndNorm | Gate
    inputs: Sequence[Op]
    outputs: Sequence[Op]
    frees: Sequence[Op] = ()


def plan_calls(graph: Graph, projections: Sequence[Projection]) -> list[FusedCall]:
    """Return the calls that lead to the input of the head, in order."""
    readers = Counter(each for op in graph.ops for each in op.inputs)
    fused: dict[Op, FusedCall | None] = {graph.head: None}  # None: another call does its work
    for each in projections:
        first, *rest = each.layers
        fused |= {first: FusedCall(each, [first.x], each.layers), **dict.fromkeys(rest)}
    for norm in graph.all(ops.Norm):
        if isinstance(total := norm.x, ops.Add) and total not in fused:
            fused |= {total: FusedCall(AddAndNorm(norm), total.inputs, [total, norm]), norm: None}
    for product in graph.all(ops.Multiply):
        for gate, other in (product.inputs, product.inputs[::-1]):
            if (
                isinstance(gate, ops.Activation)
                and readers[gate] == 1
                and gate.width == other.width
            ):
                fused |= {
                    product: FusedCall(Gate(gate.function), [gate.x, other], [product]),
                    gate: None,
                }
                break
    calls = [call for op in graph.ops if (call := fused.get(op, FusedCall(op, op.inputs, [op])))]
    last_use = {op: call for call in calls for op in [*call.outputs, *call.inputs]}
    del last_use[graph.head.x]
    return [
        call._replace(
            frees=[op for op in {*call.inputs, *call.outputs} if last_use.get(op) is call]
        )
        for call in calls
    ]
