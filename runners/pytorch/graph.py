"""A model's operations in order, and what follows from them: its tensors and its caches."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from . import ops
from .model import CacheSpec
from .ops import NotCoveredError, Op

Kind = TypeVar("Kind", bound=Op)


class Graph:
    """A model's operations, in order. Back ends trust their sizes, so those are checked here."""

    def __init__(self, head: ops.Head) -> None:
        self.head = head
        self.ops = sorted(_with_inputs([head]), key=lambda op: op.serial)
        self.tensors = {name: shape for op in self.ops for name, shape in op.tensors.items()}
        for op in self.ops:
            if op.width < 1 or not _sizes_fit(op):
                raise NotCoveredError(f"the sizes of its {type(op).__name__} do not fit together")
        # These run for every token. The rest are needed only for tokens that want logits.
        self.feeds_cache = _with_inputs(op for op in self.ops if _has_cache(op))
        # These are never rounded: a rounded score would now and then choose another expert.
        self.routers = {op.scores for op in self.all(ops.Experts)}
        # An image's token has this many features.
        num_parts = 1 + max((op.part for op in self.all(ops.AddImageFeatures)), default=0)
        self.image_width = num_parts * max(
            (op.size for op in self.all(ops.Embed) if op.image_id is None), default=0
        )

    def all(self, kind: type[Kind]) -> list[Kind]:
        return [op for op in self.ops if isinstance(op, kind)]

    def lay_out_cache(self, size: Callable[[Op], int]) -> tuple[CacheSpec, dict[Op, int]]:
        """The caches, and the byte at which each operation's part of a page or a state starts.

        `size` gives the bytes that a `KeyValues` takes in a page, or a recurrence in a state.
        """
        ends = {"page": 0, "window": 0, "state": 0}
        offsets = {}
        for op in filter(_has_cache, self.ops):
            kind = "state"
            if isinstance(op, ops.KeyValues):
                kind = "window" if op.window else "page"
            offsets[op] = ends[kind]
            ends[kind] += -(-size(op) // 64) * 64
        switches = (op.rotation.switch for op in self.all(ops.Rope))
        spec = CacheSpec(
            page_bytes=ends["page"],
            window_page_bytes=ends["window"],
            window=max((op.window or 0 for op in self.all(ops.KeyValues)), default=0),
            state_bytes=ends["state"],
            rope_switch=next(filter(None, switches), None),
        )
        return spec, offsets


def _has_cache(op: Op) -> bool:
    return isinstance(op, ops.KeyValues | ops.Convolution | ops.DeltaRule)


def _with_inputs(results: Iterable[Op]) -> set[Op]:
    found, waiting = set(), list(results)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += op.inputs
    return found


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _sizes_fit(op: Op) -> bool:
    match op:
        case ops.Norm():
            return _divides(op.size or op.width, op.width)
        case ops.Rope(rotation=rotation):
            pairs, long = len(rotation.frequencies), rotation.long_frequencies
            fits = 2 * pairs <= op.head_dim and (long is None or len(long) == pairs)
            return fits and _divides(op.head_dim, op.width)
        case ops.KeyValues():
            has_window = op.window is None or op.window > 0
            return has_window and _divides(op.head_dim, op.width) and op.values.width == op.width
        case ops.Attention():
            return _divides(op.cache.width, op.width)
        case ops.Convolution():
            return op.taps > 0
        case ops.DeltaRule():
            return (
                (op.queries.width, op.a.width) == (op.keys.width, op.b.width)
                and _divides(op.key_dim, op.keys.width)
                and _divides(op.keys.width // op.key_dim, op.heads)
                and _divides(op.heads, op.width)
            )
        case ops.Experts():
            return op.inner > 0 and 0 < op.top_k <= op.count
        case ops.Add():
            return op.y.width == op.width
        case ops.Multiply():
            return op.y.width in (1, op.width)
        case ops.Scale():
            return op.size in (1, op.width)
        case ops.PositionScale():
            return op.period > 0
        case ops.Slice():
            return _divides(op.groups, op.x.width) and (
                0 <= op.start <= op.x.width // op.groups - op.size
            )
    return True
