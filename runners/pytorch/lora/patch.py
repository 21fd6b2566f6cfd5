"""What one adapter changes in one module. The base module has already run, for all rows."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(slots=True)
class Patch:
    """Fields apply in order. LoRA is float32, as in peft; the rest has the model's dtype."""

    twin: nn.Module | None = None  # stands in for a norm or a position table
    # [out, in] of a linear layer, [vocab, hidden] of an embedding, [size] of a graph's norm
    weight: Tensor | None = None
    bias: Tensor | None = None  # [out]: added to what `weight` or `token_rows` give
    token_ids: Tensor | None = None  # [num_trained], sorted
    token_rows: Tensor | None = None  # [num_trained, hidden]
    a: Tensor | None = None  # [in, rank]; for experts, [experts, in, rank]
    b: Tensor | None = None  # [rank, out]; for experts, [experts, rank, out]
    scale: Tensor | None = None  # [out], for DoRA
    shift: Tensor | None = None  # [out]

    def apply_to_linear(self, x: Tensor, out: Tensor) -> None:
        """x: [rows, in]. out: [rows, out], changed in place; a head's is as wide as the widest."""
        if self.weight is not None:
            out.fill_(-torch.inf)
            out = out[:, : len(self.weight)]
            out.copy_(functional.linear(x.to(self.weight.dtype), self.weight, self.bias))
        if self.token_ids is not None and self.token_rows is not None:
            bias = None if self.bias is None else self.bias[self.token_ids]
            logits = functional.linear(x.to(self.token_rows.dtype), self.token_rows, bias)
            out.index_copy_(1, self.token_ids, logits.to(out.dtype))
        self._finish(None if self.a is None else x.float().mm(self.a), out)

    def apply_to_embedding(self, ids: Tensor, out: Tensor, factor: Tensor | float) -> None:
        """ids: [rows]. out: [rows, hidden], changed in place. `factor` is the module's own."""
        if self.weight is not None:
            out.copy_(self.weight[ids.clamp(max=len(self.weight) - 1)] * factor)
        if self.token_ids is not None and self.token_rows is not None:
            slots = torch.searchsorted(self.token_ids, ids).clamp_(max=len(self.token_ids) - 1)
            is_trained = self.token_ids[slots] == ids
            out.copy_(torch.where(is_trained[:, None], self.token_rows[slots] * factor, out))
        if self.a is not None:
            self._finish(self.a[ids.clamp(max=len(self.a) - 1)] * factor, out)

    def _finish(self, low: Tensor | None, out: Tensor) -> None:
        """low: [rows, rank]."""
        if low is not None and self.b is not None:
            if out.shape[1] != self.b.shape[1]:
                out = out[:, : self.b.shape[1]]
            if out.dtype == low.dtype:
                out.addmm_(low, self.b)
            else:
                out.add_(low.mm(self.b))
        if self.scale is not None:
            out.mul_(self.scale)
        if self.shift is not None:
            out[:, : len(self.shift)].add_(self.shift)


def size_bytes(patches: dict[str, Patch]) -> int:
    """The memory that the patches hold; a shared tensor counts once."""
    names = [field.name for field in fields(Patch)]
    values = [getattr(patch, name) for patch in patches.values() for name in names]
    values += [x for patch in patches.values() if patch.twin for x in patch.twin.buffers()]
    return sum({x.data_ptr(): x.nbytes for x in values if isinstance(x, Tensor)}.values())
