"""Fits an `Adapter` to a base model: it makes a patch for each module that the adapter changes.

The order is peft's: saved parameters replace the base's, then token rows, then LoRA adds to that.
"""

from collections import defaultdict

import torch
from torch import Tensor

from tokenline.contract import Adapter, Lora, TokenRows
from tokenline.errors import AdapterError, shown

from .base import BaseModelView
from .chunked import is_equal, merged_norms
from .patch import Patch


def fit(adapter: Adapter, base: BaseModelView) -> tuple[dict[str, Patch], int]:
    """Return the patches by module and the adapter's vocabulary size, or raise `AdapterError`."""
    replaced = _replaced_tensors(adapter, base)
    token_rows = _token_rows(adapter, base)
    vocab_size = _adapter_vocab_size(base, replaced, token_rows)
    shapes = dict(base.shapes)
    for module in replaced.keys() & shapes.keys():
        if (weight := replaced[module].get("weight")) is not None:
            shapes[module] = _out_and_in(base, module, weight)
    adapter.check_fit(shapes)

    patches: dict[str, Patch] = defaultdict(Patch)
    for module, tensors in replaced.items():
        _replace(patches[module], base, module, tensors)
    for module, tokens in token_rows.items():
        _set_rows(patches[module], base, module, tokens, replaced.get(module, {}))
    for module, lora in adapter.loras.items():
        _add_lora(patches[module], base, module, lora, replaced.get(module, {}))
    return dict(patches), vocab_size


def _out_and_in(base: BaseModelView, module: str, weight: Tensor) -> tuple[int, int]:
    rows, columns = weight.shape
    is_flipped = base.is_embedding(module) or base.is_transposed(module)
    return (columns, rows) if is_flipped else (rows, columns)


def _replaced_tensors(adapter: Adapter, base: BaseModelView) -> dict[str, dict[str, Tensor]]:
    """Return the saved parameters that differ from the base's, as {module: {name: tensor}}."""
    parameters = dict(adapter.parameters)
    for name, tensor in adapter.parameters.items():
        if name.rpartition(".")[0] not in adapter.untied:
            for other in base.tied_to(name):
                parameters.setdefault(other, tensor)
    replaced: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for full_name, tensor in parameters.items():
        module, _, name = full_name.rpartition(".")
        own = base.tensor(module, name)
        if own is None:
            raise AdapterError(
                f"its tensor {shown(full_name, 160)} matches no parameter of the base model"
            )
        may_resize = tensor.ndim == own.ndim and module in base.vocabulary_modules
        fixed_dims = slice(1 if may_resize else 0, None)
        if tensor.shape[fixed_dims] != own.shape[fixed_dims] or not tensor.numel():
            raise AdapterError(
                f"it was made for another base model: its {full_name} has the shape "
                f"{tuple(tensor.shape)}, and this model's has {tuple(own.shape)}"
            )
        if not is_equal(tensor, own, dtype := base.dtype_of(own)):
            replaced[module][name] = tensor.to(base.device_of(module), dtype)
    return replaced


def _token_rows(adapter: Adapter, base: BaseModelView) -> dict[str, TokenRows]:
    """Check the adapter's trained token rows, and give them to a tied head too."""
    token_rows = dict(adapter.token_rows)
    for module, tokens in token_rows.items():
        if len(base.shapes.get(module, ())) != 2 or base.is_transposed(module):
            raise AdapterError(
                f"its trainable tokens for {shown(module, 160)} match no embedding of this model"
            )
        width = base.shapes[module][0 if base.is_embedding(module) else 1]
        if tokens.rows.shape[1] != width:
            raise AdapterError(
                f"it was made for another base model: its token rows for {module} have "
                f"{tokens.rows.shape[1]} values, and this model's have {width}"
            )
    if base.embedding in token_rows:
        for name in base.tied_to(f"{base.embedding}.weight"):
            token_rows.setdefault(name.rpartition(".")[0], token_rows[base.embedding])
    return token_rows


def _adapter_vocab_size(
    base: BaseModelView, replaced: dict[str, dict[str, Tensor]], token_rows: dict[str, TokenRows]
) -> int:
    """Check that the embedding and the head agree on a vocabulary, and return its size."""
    sizes = {}
    for module in {*base.vocabulary_modules, *token_rows}:
        tensors = replaced.get(module, {})
        base_size = base.shapes[module][1 if base.is_embedding(module) else 0]
        size = len(tensors["weight"]) if "weight" in tensors else base_size
        trained = token_rows[module].token_ids if module in token_rows else ()
        # Trained rows may stand for added tokens, if they leave no gap.
        added = {token_id for token_id in trained if token_id >= size}
        if added and (module not in base.vocabulary_modules or max(added) != size + len(added) - 1):
            raise AdapterError(
                f"it trains token {max(added)}, but {module} has only {size} rows; "
                "save it with save_embedding_layers=True"
            )
        size += len(added)
        bias = tensors.get("bias", base.tensor(module, "bias"))
        if bias is not None and len(bias) != size:
            raise AdapterError(f"it gives {module} {size} tokens, but {len(bias)} biases")
        if size != base_size:
            sizes[module] = size
    if not sizes:
        return base.vocab_size
    if base.tensor("", "final_logits_bias") is not None:  # added outside the head, as in BART
        raise AdapterError("it changes the size of the vocabulary, which this model fixes")
    size = max(sizes.values())
    for module in base.vocabulary_modules:
        if sizes.get(module) != size:
            raise AdapterError(
                f"it changes the vocabulary to {size} tokens, but has no such weights for "
                f"{module}; save it with save_embedding_layers=True"
            )
    return size


def _replace(patch: Patch, base: BaseModelView, module: str, tensors: dict[str, Tensor]) -> None:
    if base.is_linear(module):
        if "weight" in tensors:
            weight = tensors["weight"]
            patch.weight = weight.T if base.is_transposed(module) else weight
            patch.bias = _tensor_in_use(base, module, "bias", tensors)
        else:
            own = _tensor_in_use(base, module, "bias", {})
            assert own is not None
            patch.shift = tensors["bias"].float() - own.float()
    elif module in base.shapes and tensors.keys() == {"weight"}:
        patch.weight = tensors["weight"]
    else:
        base.replace_other(patch, module, tensors)


def _set_rows(
    patch: Patch, base: BaseModelView, module: str, tokens: TokenRows, tensors: dict[str, Tensor]
) -> None:
    device = base.device_of(module)
    token_ids, order = torch.tensor(tokens.token_ids).sort()
    patch.token_ids = token_ids.to(device)
    patch.token_rows = tokens.rows[order].to(device, base.dtype)
    if patch.weight is None:  # `shift` will make up for a replaced bias
        patch.bias = _tensor_in_use(base, module, "bias", {})


def _add_lora(
    patch: Patch, base: BaseModelView, module: str, lora: Lora, tensors: dict[str, Tensor]
) -> None:
    if lora.is_embedding != base.is_embedding(module):
        raise AdapterError(f"its tensors for {module} are those of another type of layer")
    device = base.device_of(module)
    patch.a, patch.b = lora.a.to(device).mT, lora.b.to(device).mT
    if lora.bias is not None:
        bias = lora.bias.to(device)
        patch.shift = bias if patch.shift is None else patch.shift + bias
    if lora.magnitude is not None:
        weight = tensors["weight"] if "weight" in tensors else base.tensor(module, "weight")
        assert weight is not None
        is_flipped = lora.is_embedding or base.is_transposed(module)
        norms = merged_norms(weight, patch.a.T, patch.b.T, is_flipped=is_flipped)
        patch.scale = lora.magnitude.to(device) / norms
        if not patch.scale.isfinite().all():
            raise AdapterError(f"its DoRA weights give {module} a row of length zero")
        # DoRA leaves the bias unscaled, and `out` holds it already.
        held = patch.bias if patch.weight is not None else _tensor_in_use(base, module, "bias", {})
        if held is not None:
            correction = held.float() * (1 - patch.scale)
            patch.shift = correction if patch.shift is None else patch.shift + correction


def _tensor_in_use(
    base: BaseModelView, module: str, name: str, tensors: dict[str, Tensor]
) -> Tensor | None:
    """Return a module's tensor: the replaced one in `tensors`, or else the base model's."""
    tensor = tensors[name] if name in tensors else base.tensor(module, name)
    return None if tensor is None else tensor.to(base.device_of(module))
