"""What each call does in one step: a kernel, or PyTorch's own operation.

With no `Patched` rows and no image features, what is launched depends only on the step's sizes, so
a graph can hold it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...lora.patch import Patch
from ..reference.experts import FUNCTIONS, mix_experts
from ..reference.operations import add_image_features
from .fusion import AddAndNorm, Call, Gate
from .kernels import attention, recurrent, rowwise
from .kernels.lora import Stack, add_lora
from .step import Step
from .weights import FusedWeights, Projection


class Patched(NamedTuple):
    """The rows of one adapter, and what it changes that is not in slots."""

    rows: Tensor  # int64, among the step's tokens
    logit_rows: Tensor  # int64, among its logits
    patches: Mapping[str, Patch]
    vocab_size: int


class Resident(NamedTuple):
    """What stays on the device from step to step."""

    weights: FusedWeights
    stacks: Mapping[Projection, Stack]
    caches: Mapping[ops.Op, Tensor]
    frequencies: Mapping[ops.Rotation, Tensor]  # [short and long, pairs]
    axes: Mapping[ops.Rotation, Tensor]  # of those that have any


class Operations:
    """Runs calls on one step. Inputs and results are [rows, width]."""

    def __init__(
        self,
        resident: Resident,
        step: Step,
        patched: Sequence[Patched] = (),
        image_features: Sequence[tuple[slice, Tensor]] = (),
    ) -> None:
        self._weights, self._stacks, self._caches, self._frequencies, self._axes = resident
        self._step, self._patched, self._image_features = step, patched, image_features
        self._turns: dict[ops.Rotation, tuple[Tensor, Tensor]] = {}

    def logits(self, calls: Sequence[Call], head: ops.Head, out: Tensor | None = None) -> Tensor:
        """float32, for the wanted rows; or for all rows, written to `out`."""
        results: dict[ops.Op, Tensor] = {}
        for call in calls:
            outputs = self._run(call, [results[op] for op in call.inputs])
            results.update(zip(call.outputs, outputs, strict=True))
            for op in call.frees:
                del results[op]
        x = results[head.x]
        return self._head(head, x.index_select(0, self._step.wanted) if out is None else x, out)

    def _run(self, call: Call, inputs: list[Tensor]) -> Sequence[Tensor]:
        match call.work:
            case Projection() as projection:
                return self._project(projection, *inputs)
            case AddAndNorm(norm):
                return self._norm(norm, *inputs)
            case Gate(function):
                return [rowwise.gate(inputs[0], inputs[1], function)]
            case ops.Embed() as op:
                return [self._embed(op)]
            case op:
                return [self._single(op, inputs)]

    def _single(self, op: ops.Op, inputs: list[Tensor]) -> Tensor:
        x, step, small = inputs[0], self._step, self._weights.small
        match op:
            case ops.Norm():
                return self._norm(op, x)[1]
            case ops.Rope():
                return rowwise.rope(x, *self._turn(op.rotation), op.head_dim)
            case ops.KeyValues():
                attention.store(x, inputs[1], self._caches[op], self._paging(op))
                return x.new_empty(0)
            case ops.Attention(cache=cache):
                sinks = small(op.sinks) if op.sinks else None
                pool, paging = self._caches[cache], self._paging(cache)
                return attention.attend(x, pool, paging, op.scale, cache.window, sinks=sinks)
            case ops.Convolution():
                weight = small(f"{op.name}.weight")
                bias = small(f"{op.name}.bias") if op.bias else None
                states = self._caches.get(op, weight)  # with one tap there is none to read
                return recurrent.convolve(x, weight, bias, states, step.runs)
            case ops.DeltaRule():
                a_log, dt_bias = small(f"{op.name}.A_log"), small(f"{op.name}.dt_bias")
                return recurrent.delta_rule(inputs, a_log, dt_bias, self._caches[op], step.runs)
            case ops.Experts():
                return self._experts(op, x, inputs[1])
            case ops.Add():
                return x + inputs[1]
            case ops.AddImageFeatures():
                return add_image_features(op, x, self._image_features)
            case ops.Multiply():
                return x * inputs[1]
            case ops.Activation():
                return FUNCTIONS[op.function](x)
            case ops.Slice():
                parts: Tensor = x.unflatten(1, (op.groups, -1))
                y = parts[..., op.start : op.start + op.size].flatten(1)
                return y if y.stride(1) == 1 else y.contiguous()  # as kernels assume
            case ops.Scale(tensor=str(name)):
                return (x * (small(name) * op.factor)).to(x.dtype)
            case ops.Scale():
                return x * op.factor
            case ops.PositionScale():
                periods: Tensor = (step.positions // op.period).float()
                return (x * (periods.log1p() * op.beta + 1)[:, None]).to(x.dtype)
        raise NotImplementedError(type(op).__name__)

    def _patches(self, module: str | None) -> Iterator[tuple[Tensor, Patch]]:
        for each in self._patched:
            if module and module in each.patches:
                yield each.rows, each.patches[module]

    def _paging(self, op: ops.KeyValues) -> attention.Paging:
        return self._step.windowed if op.window else self._step.full

    def _turn(self, rotation: ops.Rotation) -> tuple[Tensor, Tensor]:
        if rotation not in self._turns:
            frequencies = self._frequencies[rotation].index_select(0, self._step.is_long)
            positions = self._step.positions[:, None]
            if rotation in self._axes:
                positions = self._step.rope_positions.index_select(1, self._axes[rotation])
            angles = positions * frequencies
            self._turns[rotation] = angles.cos() * rotation.scale, angles.sin() * rotation.scale
        return self._turns[rotation]

    def _embed(self, op: ops.Embed) -> Tensor:
        ids = self._step.ids
        # An id past the table is one that the row's adapter added.
        y = self._weights.look_up(f"{op.name}.weight", ids.clamp(max=op.vocab_size - 1))
        for rows, patch in self._patches(op.name):
            patch.apply_to_embedding(ids[rows].long(), own := y[rows], 1.0)
            y.index_copy_(0, rows, own)
        for span_rows, features in self._image_features:
            y[span_rows] = features[:, : op.size]
        return y

    def _project(self, projection: Projection, x: Tensor) -> list[Tensor]:
        y = functional.linear(x, projection.weight, projection.bias)
        if len(self._step.tiles.rows):
            add_lora(x, y, self._stacks[projection], self._step.tiles)
        outputs = []
        for op, start in zip(projection.layers, projection.bounds, strict=False):
            outputs.append(out := y[:, start : start + op.outputs])
            for rows, patch in self._patches(op.name):
                patch.apply_to_linear(x[rows], own := out[rows])
                out.index_copy_(0, rows, own)
        return outputs

    def _norm(self, op: ops.Norm, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        options = op.size or x.shape[1], op.epsilon, op.offset
        gains = self._weights.small(f"{op.name}.weight") if op.name else None
        total, normed = rowwise.add_and_norm(x, y, gains, *options)
        for rows, patch in self._patches(op.name):
            if patch.weight is not None:
                _, own = rowwise.add_and_norm(total[rows], None, patch.weight.float(), *options)
                normed.index_copy_(0, rows, own)
        return total, normed

    def _experts(self, op: ops.Experts, x: Tensor, scores: Tensor) -> Tensor:
        y = mix_experts(op, x, scores, self._weights, {})
        for rows, _, patches, _ in self._patched:
            if any(name in patches for name in op.tensors):
                y.index_copy_(
                    0, rows, mix_experts(op, x[rows], scores[rows], self._weights, patches)
                )
        return y

    def _head(self, op: ops.Head, x: Tensor, out: Tensor | None) -> Tensor:
        y = self._weights.multiply(x, f"{op.name}.weight", f"{op.name}.bias" if op.bias else None)
        logits = y.float() if out is None else out.copy_(y)
        width = max([op.outputs, *(each.vocab_size for each in self._patched)])
        if width > op.outputs:
            logits = functional.pad(logits, (0, width - op.outputs))
        for _, rows, patches, _ in self._patched:
            if op.name in patches:
                patches[op.name].apply_to_linear(x[rows], own := logits[rows])
                logits.index_copy_(0, rows, own)
        if op.scale != 1:
            logits *= op.scale
        if op.softcap:
            logits.div_(op.softcap).tanh_().mul_(op.softcap)
        for _, rows, _, vocab_size in self._patched:
            if vocab_size < width:
                logits[:, vocab_size:].index_fill_(0, rows, -torch.inf)
        return logits
