"""The form in which back ends hold and apply an adapter: a patch for each module."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(slots=True)
class Patch:
    """One adapter's changes to one module, which are applied to the base module's output.

    The fields apply in order. LoRA is float32, as in peft, and the rest has the model's dtype.
    """

    replacement: nn.Module | None = None  # stands in for a norm or a position table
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
        """Change a linear layer's output in place. x: [rows, in]. out: [rows, out].

        A head's output is as wide as the largest vocabulary in the step.
        """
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
        """Change an embedding's output in place. ids: [rows]. out: [rows, hidden].

        `factor` is what the module multiplies its rows by.
        """
        if self.weight is not None:
            out.copy_(self.weight[ids.clamp(max=len(self.weight) - 1)] * factor)
        if self.token_ids is not None and self.token_rows is not None:
            slots = torch.searchsorted(self.token_ids, ids).clamp_(max=len(self.token_ids) - 1)
            is_trained = self.token_ids[slots] == ids
            out.copy_(torch.where(is_trained[:, None], self.token_rows[slots] * factor, out))
        if self.a is not None:
            self._finish(self.a[ids.clamp(max=len(self.a) - 1)] * factor, out)

    def _finish(self, low_rank: Tensor | None, out: Tensor) -> None:
        """Add `low_rank @ b`, and then apply `scale` and `shift`. low_rank: [rows, rank]."""
        if low_rank is not None and self.b is not None:
            if out.shape[1] != self.b.shape[1]:
                out = out[:, : self.b.shape[1]]
            if out.dtype == low_rank.dtype:
                out.addmm_(low_rank, self.b)
            else:
                out.add_(low_rank.mm(self.b))
        if self.scale is not None:
            out.mul_(self.scale)
        if self.shift is not None:
            out[:, : len(self.shift)].add_(self.shift)


def size_bytes(patches: dict[str, Patch]) -> int:
    """Return the memory that the patches hold; a shared tensor counts once."""
    names = [field.name for field in fields(Patch)]
    values = [getattr(patch, name) for patch in patches.values() for name in names]
    values += [
        x for patch in patches.values() if patch.replacement for x in patch.replacement.buffers()
    ]
    return sum({x.data_ptr(): x.nbytes for x in values if isinstance(x, Tensor)}.values())
