"""What each operation computes, for the rows of one step."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from .attention import Pools, Visibility
from .cache import CacheViews
from .experts import FUNCTIONS, mix_experts
from .recurrences import Recurrences
from .rows import StepRows
from .weights import WeightSource


class ReferenceOperations:
    """Runs single operations on `rows`. Inputs and results are [rows, width]."""

    def __init__(self, rows: StepRows, weights: WeightSource, cache: CacheViews) -> None:
        self._rows, self._weights, self._views = rows, weights, cache.views

    def run(self, op: ops.Op, inputs: Sequence[Tensor]) -> Tensor:
        """`inputs` are the results of `op.inputs`. None of them is changed."""
        if isinstance(op, ops.Embed):
            return self._embed(op)
        x = inputs[0]
        match op:
            case ops.Head():
                return self._head(op, x)
            case ops.Linear():
                return self._linear(op, x, op.outputs)
            case ops.Norm():
                return self._norm(op, x)
            case ops.Add():
                return x + inputs[1]
            case ops.AddImageFeatures():
                return add_image_features(op, x, self._rows.image_features)
            case ops.Multiply():
                return x * inputs[1]
            case ops.Activation():
                return FUNCTIONS[op.function](x)
            case ops.Rope():
                return self._rope(op, x)
            case ops.KeyValues():
                keys, values = (each.unflatten(1, (op.heads, -1)) for each in inputs)
                self._rows.paged(bool(op.window)).store(self._pools(op), keys, values)
                return x.new_empty(len(x), 0)
            case ops.Attention():
                return self._attention(op, x)
            case ops.Slice():
                parts: Tensor = x.unflatten(1, (op.groups, -1))
                return parts[..., op.start : op.start + op.size].flatten(1)
            case ops.Scale(tensor=str(name)):
                return (x * (self._weights.float32(name) * op.factor)).to(x.dtype)
            case ops.Scale():
                return x * op.factor
            case ops.PositionScale():
                periods: Tensor = (self._rows.positions // op.period).float()
                return (x * (periods.log1p() * op.beta + 1)[:, None]).to(x.dtype)
            case ops.Convolution():
                return self._convolution(op, x)
            case ops.DeltaRule():
                return self._delta_rule(op, *inputs)
            case ops.Experts():
                return self._experts(op, x, inputs[1])
        raise NotImplementedError(type(op).__name__)

    def _embed(self, op: ops.Embed) -> Tensor:
        ids = ids_to_embed(op, self._rows.ids, self._rows.image_features)
        # An id past the table is one that the row's adapter added.
        y = self._weights.look_up(f"{op.name}.weight", ids.clamp(max=op.vocab_size - 1))
        for rows, patch in self._rows.patches(op.name):
            patch.apply_to_embedding(ids[rows], y[rows], 1.0)
        return put_image_features(op, y, self._rows.image_features)

    def _linear(self, op: ops.Linear, x: Tensor, width: int) -> Tensor:
        y = self._weights.multiply(x, f"{op.name}.weight", f"{op.name}.bias" if op.bias else None)
        if width > op.outputs:
            y = functional.pad(y, (0, width - op.outputs))
        for rows, patch in self._rows.patches(op.name):
            patch.apply_to_linear(x[rows], y[rows])
        return y

    def _head(self, op: ops.Head, x: Tensor) -> Tensor:
        segments = self._rows.segments
        width = max(adapter.vocab_size for _, adapter in segments)
        logits = self._linear(op, x, width).float()
        if op.scale != 1:
            logits *= op.scale
        if op.softcap:
            logits.div_(op.softcap).tanh_().mul_(op.softcap)
        for rows, adapter in segments:
            if adapter.vocab_size < logits.shape[1]:
                logits[rows, adapter.vocab_size :] = -torch.inf
        return logits[:, :width]

    def _norm(self, op: ops.Norm, x: Tensor) -> Tensor:
        size = op.size or x.shape[1]
        parts = x.float().unflatten(1, (-1, size))

        def normed(parts: Tensor, gains: Tensor | None) -> Tensor:
            if gains is not None and op.offset:
                gains = gains + op.offset
            return functional.rms_norm(parts, (size,), gains, op.epsilon)

        y = normed(parts, self._weights.float32(f"{op.name}.weight") if op.name else None)
        for rows, patch in self._rows.patches(op.name):
            if patch.weight is not None:
                y[rows] = normed(parts[rows], patch.weight.float())
        return y.flatten(1).to(x.dtype)

    def _rope(self, op: ops.Rope, x: Tensor) -> Tensor:
        cos, sin = self._rows.cos_sin(op.rotation, x.dtype)
        heads, size = x.unflatten(1, (-1, op.head_dim)), cos.shape[-1]
        part = heads[..., :size]
        y = (part * cos).addcmul_(part.roll(size // 2, -1), sin)
        return (y if size == op.head_dim else torch.cat([y, heads[..., size:]], -1)).flatten(1)

    def _pools(self, op: ops.KeyValues) -> Pools:
        keys, values = self._views[op].unbind(1)
        return keys, values

    def _attention(self, op: ops.Attention, x: Tensor) -> Tensor:
        return (
            self._rows.paged(bool(op.cache.window))
            .attend(
                self._pools(op.cache),
                x.unflatten(1, (-1, op.cache.head_dim)),
                _visibility(op.cache.window),
                scaling=op.scale,
                softcap=None,
                sinks=self._weights.float32(op.sinks) if op.sinks else None,
            )
            .flatten(1)
        )

    @functools.cached_property
    def _recurrences(self) -> Recurrences:
        return Recurrences(self._rows.spans, self._weights.device)

    def _convolution(self, op: ops.Convolution, x: Tensor) -> Tensor:
        weight = self._weights.float32(f"{op.name}.weight")[:, 0]
        if op.taps == 1:  # it has no state
            y = x * weight[:, 0]
        else:
            y = self._recurrences.convolve(x.float(), weight, self._views[op])
        if op.bias:
            y += self._weights.float32(f"{op.name}.bias")
        return y.to(x.dtype)

    def _delta_rule(self, op: ops.DeltaRule, *inputs: Tensor) -> Tensor:
        v, q, k, a, b = (each.float() for each in inputs)

        def unit_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (-1, op.key_dim))
            x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(op.heads // x.shape[1], 1)

        rate = self._weights.float32(f"{op.name}.A_log").exp()
        log_decay = -rate * functional.softplus(a + self._weights.float32(f"{op.name}.dt_bias"))
        y = self._recurrences.delta_rule(
            unit_heads(q) * op.key_dim**-0.5,
            unit_heads(k),
            v.unflatten(1, (op.heads, -1)),
            log_decay[..., None],
            b.sigmoid()[..., None],
            self._views[op],
        )
        return y.flatten(1).to(self._weights.dtype)

    def _experts(self, op: ops.Experts, x: Tensor, scores: Tensor) -> Tensor:
        if not any(any(self._rows.patches(name)) for name in op.tensors):
            return mix_experts(op, x, scores, self._weights, {})
        return torch.cat(
            [
                mix_experts(op, x[rows], scores[rows], self._weights, adapter.patches)
                for rows, adapter in self._rows.segments
            ]
        )


def ids_to_embed(op: ops.Embed, ids: Tensor, features: Sequence[tuple[slice, Tensor]]) -> Tensor:
    """The step's ids, with `op.image_id` for each token of an image if the table has one."""
    if op.image_id is not None and features:
        ids = ids.clone()
        for rows, _ in features:
            ids[rows] = op.image_id
    return ids


def put_image_features(
    op: ops.Embed, y: Tensor, features: Sequence[tuple[slice, Tensor]]
) -> Tensor:
    if op.image_id is None:
        for rows, values in features:
            y[rows] = values[:, : op.size]
    return y


def add_image_features(
    op: ops.AddImageFeatures, x: Tensor, images: Sequence[tuple[slice, Tensor]]
) -> Tensor:
    y = x.clone() if images else x
    for rows, features in images:
        y[rows] += features[:, op.part * op.width : (op.part + 1) * op.width].to(y)
    return y


@functools.cache
def _visibility(window: int | None) -> Visibility:
    """One object for each window, so that its layers share their masks."""

    def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query - key < window if window else key >= 0

    return Visibility(allows, window)
