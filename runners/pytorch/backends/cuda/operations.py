"""What each call does in one step: a kernel, or PyTorch's own operation.

With no `PatchedRows` and no image features, what is launched depends only on the step's sizes, so a
CUDA graph can hold it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...lora.patch import Patch
from ..reference.experts import FUNCTIONS, mix_experts
from ..reference.operations import add_image_features, ids_to_embed, put_image_features
from .fusion import AddAndNorm, FusedCall, Gate
from .kernels import attention, recurrent, rowwise
from .kernels.lora import Stack, add_lora
from .step import StepInputs
from .weights import FusedWeights, Projection


class PatchedRows(NamedTuple):
    """The rows of one adapter, and what it changes that is not in slots."""

    rows: Tensor  # int64, among the step's tokens
    logit_rows: Tensor  # int64, among its logits
    patches: Mapping[str, Patch]
    vocab_size: int


class ResidentTensors(NamedTuple):
    """What stays on the device from step to step."""

    weights: FusedWeights
    stacks: Mapping[Projection, Stack]
    caches: Mapping[ops.Op, Tensor]
    frequencies: Mapping[ops.Rotation, Tensor]  # [short and long, pairs]
    axes: Mapping[ops.Rotation, Tensor]  # of those that have any


class CudaOperations:
    """Runs calls on one step. Inputs and results are [rows, width]."""

    def __init__(
        self,
        resident: ResidentTensors,
        step: StepInputs,
        patched: Sequence[PatchedRows] = (),
        image_features: Sequence[tuple[slice, Tensor]] = (),
    ) -> None:
        self._weights, self._stacks, self._caches, self._frequencies, self._axes = resident
        self._step, self._patched, self._image_features = step, patched, image_features
        self._cos_sin_cache: dict[ops.Rotation, tuple[Tensor, Tensor]] = {}

    def logits(
        self, calls: Sequence[FusedCall], head: ops.Head, out: Tensor | None = None
    ) -> Tensor:
        """Return float32 logits for the wanted rows. With `out`, write those of all rows there."""
        results: dict[ops.Op, Tensor] = {}
        for call in calls:
            outputs = self._run(call, [results[op] for op in call.inputs])
            results.update(zip(call.outputs, outputs, strict=True))
            for op in call.frees:
                del results[op]
        x = results[head.x]
        return self._head(head, x.index_select(0, self._step.wanted) if out is None else x, out)

    def _run(self, call: FusedCall, inputs: list[Tensor]) -> Sequence[Tensor]:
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
        x, step, float32 = inputs[0], self._step, self._weights.float32
        match op:
            case ops.Norm():
                return self._norm(op, x)[1]
            case ops.Rope():
                return rowwise.rope(x, *self._cos_sin(op.rotation), op.head_dim)
            case ops.KeyValues():
                attention.store(x, inputs[1], self._caches[op], self._paging(op))
                return x.new_empty(0)
            case ops.Attention(cache=cache):
                sinks = float32(op.sinks) if op.sinks else None
                pool, paging = self._caches[cache], self._paging(cache)
                return attention.attend(x, pool, paging, op.scale, cache.window, sinks=sinks)
            case ops.Convolution():
                weight = float32(f"{op.name}.weight")
                bias = float32(f"{op.name}.bias") if op.bias else None
                states = self._caches.get(op, weight)  # with one tap there is none to read
                return recurrent.convolve(x, weight, bias, states, step.runs)
            case ops.DeltaRule():
                a_log, dt_bias = float32(f"{op.name}.A_log"), float32(f"{op.name}.dt_bias")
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
                return (x * (float32(name) * op.factor)).to(x.dtype)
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

    def _paging(self, op: ops.KeyValues) -> attention.PageTables:
        return self._step.windowed if op.window else self._step.full

    def _cos_sin(self, rotation: ops.Rotation) -> tuple[Tensor, Tensor]:
        if rotation not in self._cos_sin_cache:
            frequencies = self._frequencies[rotation].index_select(0, self._step.is_long)
            positions = self._step.positions[:, None]
            if rotation in self._axes:
                positions = self._step.rope_positions.index_select(1, self._axes[rotation])
            angles = positions * frequencies
            self._cos_sin_cache[rotation] = (
                angles.cos() * rotation.scale,
                angles.sin() * rotation.scale,
            )
        return self._cos_sin_cache[rotation]

    def _embed(self, op: ops.Embed) -> Tensor:
        ids = ids_to_embed(op, self._step.ids, self._image_features)
        # An id past the table is one that the row's adapter added.
        y = self._weights.look_up(f"{op.name}.weight", ids.clamp(max=op.vocab_size - 1))
        for rows, patch in self._patches(op.name):
            own = y[rows]  # a copy, since `rows` is a tensor
            patch.apply_to_embedding(ids[rows].long(), own, 1.0)
            y.index_copy_(0, rows, own)
        return put_image_features(op, y, self._image_features)

    def _project(self, projection: Projection, x: Tensor) -> list[Tensor]:
        y = functional.linear(x, projection.weight, projection.bias)
        if len(self._step.tiles.rows):
            add_lora(x, y, self._stacks[projection], self._step.tiles)
        outputs = []
        for op, start in zip(projection.layers, projection.bounds, strict=False):
            out = y[:, start : start + op.outputs]
            outputs.append(out)
            for rows, patch in self._patches(op.name):
                own = out[rows]
                patch.apply_to_linear(x[rows], own)
                out.index_copy_(0, rows, own)
        return outputs

    def _norm(self, op: ops.Norm, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Tensor]:
        options = op.size or x.shape[1], op.epsilon, op.offset
        gains = self._weights.float32(f"{op.name}.weight") if op.name else None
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
                own = logits[rows]
                patches[op.name].apply_to_linear(x[rows], own)
                logits.index_copy_(0, rows, own)
        if op.scale != 1:
            logits *= op.scale
        if op.softcap:
            logits.div_(op.softcap).tanh_().mul_(op.softcap)
        for _, rows, _, vocab_size in self._patched:
            if vocab_size < width:
                logits[:, vocab_size:].index_fill_(0, rows, -torch.inf)
        return logits
