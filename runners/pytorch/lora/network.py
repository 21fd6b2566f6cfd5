"""What fitting an adapter needs to know of a transformers model.

Another thread may be in the forward pass, so nothing here changes a module or loads its weights.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .base import cannot_replace
from .patch import Patch


class NetworkView:
    """The `BaseModelView` of a transformers model."""

    def __init__(self, model: Any) -> None:
        self.modules: dict[str, Any] = dict(model.named_modules())
        names = {module: name for name, module in self.modules.items()}
        self.embedding = names.get(model.get_input_embeddings(), "")
        self.head = names.get(model.get_output_embeddings(), "")
        self.dtype: torch.dtype = model.dtype
        self._device: torch.device = model.device
        # The layers that can take LoRA: {module: (out_features, in_features)}.
        self.shapes = {
            name: shape for name, module in self.modules.items() if (shape := _shape(module))
        }
        self.vocab_size = self.shapes[self.head][0] if self.head in self.shapes else 0
        self._tied = {**model.all_tied_weights_keys}  # {parameter: the parameter that it shares}
        # The layers with a row for each token. Some models have a second table, as Gemma 3n does.
        tied = [name.rpartition(".")[0] for name in self.tied_to(f"{self.embedding}.weight")]
        self.vocabulary_modules = [
            name
            for name in self.shapes
            if name in (self.embedding, self.head, *tied) or name.startswith(f"{self.embedding}_")
        ]

    def is_embedding(self, module: str) -> bool:
        return isinstance(self.modules[module], nn.Embedding)

    def is_linear(self, module: str) -> bool:
        return module in self.shapes and not self.is_embedding(module)

    def is_transposed(self, module: str) -> bool:
        layer = self.modules[module]
        return isinstance(layer, Conv1D) or getattr(layer, "transposed", False)

    def is_in_head(self, module: str) -> bool:
        return module.partition(".")[0] == self.head.partition(".")[0]

    def tied_to(self, parameter: str) -> list[str]:
        origin = self._tied.get(parameter, parameter)
        names = [origin, *(name for name, shared in self._tied.items() if shared == origin)]
        return [x for x in names if x != parameter and x.rpartition(".")[0] in self.modules]

    def device_of(self, module: str) -> torch.device:
        layer = self.modules[module]
        device = getattr(layer.__dict__.get("_hf_hook"), "execution_device", None)
        if device is None:
            device = next((p.device for p in layer.parameters(recurse=False)), self._device)
        return torch.device(device)

    def tensor(self, module: str, name: str) -> Tensor | None:
        """Return a tensor as a checkpoint would hold it, even if packed or offloaded."""
        layer = self.modules.get(module)
        if layer is None:
            return None
        if name == "weight" and hasattr(layer, "dense_weight"):
            weight: Tensor = layer.dense_weight()
            return weight.T if self.is_transposed(module) else weight
        found = getattr(layer, name, None)
        if not isinstance(found, Tensor):
            return None
        if type(found).__name__ in ("Params4bit", "Int8Params"):
            from transformers.integrations.bitsandbytes import dequantize_bnb_weight

            dense: Tensor = dequantize_bnb_weight(found, getattr(layer, "state", None))  # type: ignore[arg-type]
            return dense.to(self.dtype)
        hook = layer.__dict__.get("_hf_hook")
        if found.is_meta and hook is not None:
            stored: Tensor = hook.weights_map[name]
            return stored.to(found.dtype)
        return found.detach()

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype

    def replace_other(self, patch: Patch, module: str, tensors: dict[str, Tensor]) -> None:
        kind = type(self.modules[module]).__name__
        if not self.is_embedding(module) and "Norm" not in kind:
            raise cannot_replace(module, kind)
        patch.replacement = self._copy_with(module, tensors)

    def _copy_with(self, module: str, replaced: dict[str, Tensor]) -> nn.Module:
        """Copy a module that has no children, without its hooks and with some tensors replaced."""
        replacement: nn.Module = copy.copy(self.modules[module])
        for name in ("forward", "_old_forward", "_hf_hook"):
            replacement.__dict__.pop(name, None)
        names = [*replacement._parameters, *replacement._buffers]
        replacement._parameters, replacement._buffers = {}, {}
        for name in names:
            tensor = replaced[name] if name in replaced else self.tensor(module, name)
            replacement._buffers[name] = (
                None if tensor is None else tensor.to(self.device_of(module))
            )
        return replacement


def _shape(module: Any) -> tuple[int, int] | None:
    if isinstance(module, nn.Embedding):
        # Some position tables take a mask or a shape in place of ids.
        takes_ids = len(inspect.signature(type(module).forward).parameters) == 2
        return (module.embedding_dim, module.num_embeddings) if takes_ids else None
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if isinstance(module, nn.Linear) or hasattr(module, "dense_weight"):
        return module.out_features, module.in_features
    return None
