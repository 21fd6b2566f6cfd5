"""Linear layers with float16 weights and float32 sums, by FBGEMM, for x86 CPUs.

Decoding is bound by memory, so half the bytes is most of the speed. Only weights that float16
holds are narrowed: the result stays that of float32.
"""

import functools
import platform

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# bfloat16 weights lose only their tiniest values, far below this. Rounding true float32 weights
# costs 2e-4, which moves GPT-2's logprobs by more than 0.01.
_MAX_RELATIVE_ERROR = 1e-5


class Float16Linear(nn.Module):
    """Stands in for an `nn.Linear`, or for a `Conv1D`, which stores its weight `transposed`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, transposed: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self.transposed = transposed
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return result

    def dense_weight(self) -> Tensor:
        """A new float32 [out_features, in_features]."""
        weight: Tensor = torch.ops.quantized.linear_unpack_fp16(self._packed)[0]
        return weight

    @functools.cached_property
    def weight(self) -> Tensor:
        """For the few architectures that read a layer's weight themselves."""
        return self.dense_weight().T if self.transposed else self.dense_weight()


def has_float16_kernels() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


def narrow_linears(network: nn.Module) -> int:
    """Replace, under the same name, each linear layer that fits. Returns how many did."""
    # Names alone are listed, so that each float32 weight is freed as soon as it is narrowed.
    # A subclass may compute anything, so only the exact types count.
    names = [name for name, layer in network.named_modules() if type(layer) in (nn.Linear, Conv1D)]
    count = 0
    for name in names:
        layer = network.get_submodule(name)
        assert isinstance(layer, nn.Linear | Conv1D)
        transposed = isinstance(layer, Conv1D)
        weight = layer.weight.T if transposed else layer.weight
        if _fits_float16(weight):
            network.set_submodule(name, Float16Linear(weight, layer.bias, transposed))
            count += 1
    return count


def _fits_float16(weight: Tensor) -> bool:
    error = weight.half().float().sub_(weight).norm()
    return bool(error <= _MAX_RELATIVE_ERROR * weight.norm())
