"""What fitting an adapter needs to know of a base model, however that model is run."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tokenline.errors import AdapterError

from .patch import Patch


class BaseModelView(Protocol):
    """Read-only access to a base model's modules and tensors, by name."""

    @property
    def embedding(self) -> str: ...

    @property
    def head(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The layers that can take LoRA: {module: (out, in)}, or (experts, out, in) for a stack."""

    @property
    def vocabulary_modules(self) -> Sequence[str]:
        """The layers with a row for each token. Gemma 4 has a second table."""

    def is_embedding(self, module: str) -> bool: ...

    def is_linear(self, module: str) -> bool: ...

    def is_transposed(self, module: str) -> bool:
        """Return whether its weight is stored as [in_features, out_features], as in GPT-2."""

    def tied_to(self, parameter: str) -> list[str]:
        """Return the other names of the same tensor."""

    def device_of(self, module: str) -> torch.device: ...

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """Return the dtype in which the model computes with this tensor of its own."""

    def tensor(self, module: str, name: str) -> Tensor | None:
        """Return a parameter or a buffer. It may be mapped from a file, so do not keep it."""

    def replace_other(self, patch: Patch, module: str, tensors: dict[str, Tensor]) -> None:
        """Patch a module that takes no LoRA, such as a norm, or raise `cannot_replace`."""


def cannot_replace(module: str, kind: str) -> AdapterError:
    # Such a module may mix rows or hold state, or its parent may read its weights directly.
    return AdapterError(
        f"it replaces weights of {module}, a {kind}; only those of linear, "
        "embedding and normalization layers can differ between adapters"
    )
