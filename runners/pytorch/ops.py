"""The operations that models are written with, and that every back end implements.

An operation stands for its own result: a row of `width` numbers for each token of a step. Making
one computes nothing. A family chains them from `Embed` to `Head`, and a back end runs that graph.
Only `Attention`, `Convolution` and `DeltaRule` let a token see others.

A `name` is a module's, as transformers' text-only model and peft spell it.
"""

import itertools
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Shapes = dict[str, tuple[int, ...]]
Function = Literal["silu", "gelu_tanh", "sigmoid"]

_serials = itertools.count()


class NotCoveredError(Exception):
    """Why a model must run on transformers' own modules."""


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What all operations share. `+` and `*` work as on tensors."""

    serial: int = field(default_factory=_serials.__next__, init=False)  # the order of making

    @property
    def inputs(self) -> list["Op"]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def width(self) -> int:
        return self.inputs[0].width

    @property
    def tensors(self) -> Shapes:
        """What it reads from the checkpoint."""
        return {}

    def __add__(self, other: "Op") -> "Op":
        return Add(self, other)

    def __mul__(self, other: "Op | float") -> "Op":
        if isinstance(other, Op):
            return Multiply(self, other)
        return self if other == 1 else Scale(self, other)

    def split(self, *sizes: int, groups: int = 1) -> list["Op"]:
        """Cut each of `groups` equal parts of a row into pieces of these sizes."""
        starts = itertools.accumulate(sizes, initial=0)
        return [Slice(self, at, size, groups) for at, size in zip(starts, sizes, strict=False)]


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """Each token's row of a table. An image's token takes the first part of its features."""

    name: str
    vocab_size: int
    size: int
    image_id: int | None = None  # if set, an image's token takes this id's row, and no features

    @property
    def width(self) -> int:
        return self.size

    @property
    def tensors(self) -> Shapes:
        return {f"{self.name}.weight": (self.vocab_size, self.size)}


@dataclass(frozen=True, eq=False, repr=False)
class AddImageFeatures(Op):
    """x, plus a later part of its features for an image's token. Parts are as wide as x."""

    x: Op
    part: int


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """x @ weight.T + bias, with each row's own adapter."""

    x: Op
    name: str
    outputs: int
    bias: bool = False

    @property
    def width(self) -> int:
        return self.outputs

    @property
    def tensors(self) -> Shapes:
        bias: Shapes = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": (self.outputs, self.x.width), **bias}


@dataclass(frozen=True, eq=False, repr=False)
class Head(Linear):
    """The logits: softcap * tanh(linear(x) * scale / softcap). An adapter may add outputs."""

    tied_to: str | None = None  # the embedding whose weight it has, unless one is saved for it
    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Op):
    """RMSNorm of each `size` columns, or of the whole row, times (offset + weight)."""

    x: Op
    name: str | None  # None: it has no weight
    epsilon: float
    size: int | None = None
    offset: float = 0.0

    @property
    def tensors(self) -> Shapes:
        return {f"{self.name}.weight": (self.size or self.width,)} if self.name else {}


@dataclass(frozen=True, eq=False)
class Rotation:
    """A rope's angles. Layers that share this object share its cosines and sines."""

    frequencies: Tensor  # float32 [pairs]; an angle is a float32 product with the position
    scale: float = 1.0  # of the cosines and sines
    # LongRoPE: all positions of a sequence of more than `switch` tokens take other frequencies.
    switch: int | None = None
    long_frequencies: Tensor | None = None
    # Multimodal rope: int64 [pairs], whether a pair turns by a token's time (0), row or column.
    axes: Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    """In each head, turn column i with column pairs + i. Columns past 2 * pairs stay."""

    x: Op
    rotation: Rotation
    head_dim: int


@dataclass(frozen=True, eq=False, repr=False)
class KeyValues(Op):
    """Keys and values, stored in pages. It has no result: one `Attention` or more read it."""

    keys: Op
    values: Op  # as wide as the keys
    head_dim: int
    window: int | None = None  # a token sees this many, itself included

    @property
    def heads(self) -> int:
        return self.keys.width // self.head_dim


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Causal attention, except within a bidirectional image.

    Neighbouring query heads share a head of keys and values.
    """

    queries: Op
    cache: KeyValues
    scale: float  # of the scores
    sinks: str | None = None  # a tensor: for each head, a score with a weight and no value

    @property
    def heads(self) -> int:
        return self.width // self.cache.head_dim

    @property
    def tensors(self) -> Shapes:
        return {self.sinks: (self.heads,)} if self.sinks else {}


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Op):
    """A causal convolution of each column by itself. Its state is the last `taps - 1` inputs."""

    x: Op
    name: str
    taps: int
    bias: bool = False

    @property
    def tensors(self) -> Shapes:
        bias: Shapes = {f"{self.name}.bias": (self.width,)} if self.bias else {}
        return {f"{self.name}.weight": (self.width, 1, self.taps), **bias}


@dataclass(frozen=True, eq=False, repr=False)
class DeltaRule(Op):
    """The gated delta rule. Each value head has a float32 state S of [key_dim, value_dim].

    With q and k each divided by sqrt(its sum of squares + 1e-6), a token does:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_dim)
    """

    values: Op
    queries: Op
    keys: Op  # neighbouring value heads share a head of queries and keys
    a: Op  # a column for each value head
    b: Op
    name: str
    key_dim: int

    @property
    def heads(self) -> int:
        return self.a.width

    @property
    def value_dim(self) -> int:
        return self.width // self.heads

    @property
    def tensors(self) -> Shapes:
        return {f"{self.name}.A_log": (self.heads,), f"{self.name}.dt_bias": (self.heads,)}


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1), where g = min(gate, limit)."""

    alpha: float
    limit: float


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Op):
    """The gated MLPs of each row's `top_k` best experts, weighted by the softmax of `scores`."""

    x: Op
    scores: Op  # a column for each expert
    name: str
    inner: int
    top_k: int
    function: Function | ClampedSwiglu = "silu"
    renormalize: bool = True  # the chosen weights are scaled to sum to 1
    bias: bool = False
    expert_scales: str | None = None  # a tensor: a last factor for each expert's weight

    @property
    def count(self) -> int:
        return self.scores.width

    @property
    def tensors(self) -> Shapes:
        """However a file stores them, all of the gate's outputs come before those of up."""
        shapes: Shapes = {
            f"{self.name}.gate_up_proj": (self.count, 2 * self.inner, self.width),
            f"{self.name}.down_proj": (self.count, self.width, self.inner),
        }
        if self.bias:
            shapes |= {f"{name}_bias": shape[:2] for name, shape in shapes.items()}
        return shapes | ({self.expert_scales: (self.count,)} if self.expert_scales else {})


@dataclass(frozen=True, eq=False, repr=False)
class Activation(Op):
    """A function of each number."""

    x: Op
    function: Function


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    """The sum of two results of one width."""

    x: Op
    y: Op


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Op):
    """The product of two results. `y` is as wide as `x`, or has one column."""

    x: Op
    y: Op


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Op):
    """x times a constant, and times a tensor of `size` numbers: one, or one for each column."""

    x: Op
    factor: float = 1.0
    tensor: str | None = None
    size: int = 1

    @property
    def tensors(self) -> Shapes:
        return {self.tensor: (self.size,)} if self.tensor else {}


@dataclass(frozen=True, eq=False, repr=False)
class PositionScale(Op):
    """x * (1 + beta * log(1 + position // period))."""

    x: Op
    beta: float
    period: int


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Op):
    """`size` columns from `start`, out of each of `groups` equal parts of a row."""

    x: Op
    start: int
    size: int
    groups: int = 1

    @property
    def width(self) -> int:
        return self.size * self.groups
