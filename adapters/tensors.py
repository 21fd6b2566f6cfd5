"""Parses a weights file into float32 arrays, and refuses values that would overflow.

The work is done in NumPy: a PyTorch operation would wake threads on the model's cores.
"""

import io
from typing import Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray

from tokenline.errors import AdapterError, first_line, shown

Array = NDArray[np.float32]
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of choice
# An MLP multiplies three updates, and the next norm squares that: (1e6 ** 3) ** 2 is near the end
# of float32. Trained adapters stay many orders of magnitude below.
MAX_GAIN = 1e6
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def parse_tensors(name: str, data: bytes) -> dict[str, Array]:
    """Parse the file called `name`. Each array has memory of its own, and may be written to."""
    if data.startswith(b"version https://git-lfs"):
        raise AdapterError(f"its {name} is a Git LFS pointer, not the weights")
    arrays = _parse_pickle(name, data) if name.endswith(".bin") else _parse_safetensors(name, data)
    for key, array in arrays.items():
        check_finite(key, array)
    return arrays


def check_finite(key: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise AdapterError(f"its weights for {shown(key, 160)} hold NaN or infinite values")


def check_update(module: str, a: Array, b: Array) -> None:
    """Refuse a LoRA pair whose weights are finite, but whose products would not be."""
    a_norms, b_norms = _row_norms(a), _row_norms(b.swapaxes(-1, -2))  # [..., rank]
    gains = np.asarray((a_norms * b_norms).sum(-1))  # bounds the norm of B @ A, for each expert
    if max(x.max(initial=0) for x in (a_norms, b_norms, gains)) > MAX_GAIN:
        raise AdapterError(
            f"its weights for {shown(module, 160)} would overflow: they can multiply an "
            f"activation by more than {MAX_GAIN:.0e}"
        )


def _row_norms(matrix: Array) -> NDArray[np.float64]:
    squares: NDArray[np.float64] = np.einsum("...i,...i->...", matrix, matrix, dtype=np.float64)
    return np.sqrt(squares)


def _parse_safetensors(name: str, data: bytes) -> dict[str, Array]:
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise AdapterError(f"its {name} is truncated or damaged: {first_line(error)}") from None
    return {key: _to_float32(key, tensor).reshape(tensor["shape"]) for key, tensor in tensors}


def _to_float32(key: str, tensor: dict[str, Any]) -> Array:
    dtype, data = tensor["dtype"], tensor["data"]
    if dtype == "BF16":  # the upper half of a float32
        bits: NDArray[np.uint32] = np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32)
        return bits.view(np.float32)
    if dtype not in _FLOATS:
        raise _not_float(key, dtype)
    return np.frombuffer(data, _FLOATS[dtype]).astype(np.float32, copy=False)


def _parse_pickle(name: str, data: bytes) -> dict[str, Array]:
    try:
        tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:  # unpickling can raise nearly anything
        raise AdapterError(
            f"its {name} is truncated or damaged, or holds objects other than tensors"
        ) from None
    if not isinstance(tensors, dict):
        raise AdapterError(f"its {name} does not hold tensors by name")
    arrays = {}
    for key, tensor in tensors.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if not isinstance(key, str) or not is_dense or tensor.is_meta:
            raise AdapterError(f"its {name} holds {shown(key, 160)}, which is not a named tensor")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise _not_float(key, tensor.dtype)
        arrays[key] = tensor.detach().float().numpy().copy()  # tied tensors share their memory
    return arrays


def _not_float(key: str, dtype: object) -> AdapterError:
    return AdapterError(
        f"its tensor {shown(key, 160)} is {dtype}, not float32, float16 or bfloat16"
    )
