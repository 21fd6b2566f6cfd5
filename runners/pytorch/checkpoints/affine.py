"""AWQ, GPTQ and compressed-tensors checkpoints. In each, a weight is `scale * (code - zero)`."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .blocks import GROUP, Quantized
from .files import FLOATS, Weight
from .safetensors import Safetensors

_PACKED_DTYPES = ("I32",)
_COMPRESSED = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _AffineFiles(Safetensors, abc.ABC):
    """Gives each quantized module a `weight`, which it puts together from the module's tensors."""

    marker: str  # the tensor that every quantized module has

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        names = (name for name in self.headers if name.endswith(f".{self.marker}"))
        modules = [name.removesuffix(f".{self.marker}") for name in names]
        self._shapes = {f"{module}.weight": self._check(module) for module in modules}
        assembled = {name: ("F32", shape) for name, shape in self._shapes.items()}
        self.headers = {**self.headers, **assembled}

    def __getitem__(self, name: str) -> Weight:
        if name in self._shapes:
            return self._assemble(name.removesuffix(".weight"), *self._shapes[name])
        return self.raw(name)

    @abc.abstractmethod
    def _check(self, module: str) -> tuple[int, int]:
        """Check that the module's tensors fit together, and return its weight's shape."""

    @abc.abstractmethod
    def _assemble(self, module: str, outputs: int, inputs: int) -> Weight: ...

    def _matrix_shape(self, name: str, dtypes: tuple[str, ...]) -> tuple[int, int]:
        dtype, shape = self.headers.get(name, ("", ()))
        if dtype not in dtypes or len(shape) != 2 or 0 in shape:
            raise self.refusal(f"its {name} is not a matrix of {' or '.join(dtypes)}")
        return shape[0], shape[1]

    def _groups(self, name: str, inputs: int, count: int) -> Tensor:
        """Return each column's group: as the tensor `name` lists them, or in even runs."""
        if name in self:
            self.require(name, (inputs,), ("I32", "I64"))
            groups = self.raw(name).long()
            if groups.min() >= 0 and groups.max() < count:
                return groups
            if (groups != -1).any():  # which stands for no list
                raise self.refusal(f"its {name} names groups that it does not have")
        if inputs % count:
            raise self.refusal(f"it has no {name}, and uneven groups")
        return torch.arange(inputs) // (inputs // count)


class _Awq(_AffineFiles):
    """AWQ. An int32 word holds the 4-bit codes of eight outputs: the even ones, then the odd."""

    marker = "qweight"

    def _check(self, module: str) -> tuple[int, int]:
        inputs, words = self._matrix_shape(f"{module}.qweight", _PACKED_DTYPES)
        groups, _ = self._matrix_shape(f"{module}.scales", FLOATS)
        self.require(f"{module}.scales", (groups, 8 * words))
        self.require(f"{module}.qzeros", (groups, words), _PACKED_DTYPES)
        self._groups(f"{module}.g_idx", inputs, groups)
        return 8 * words, inputs

    def _assemble(self, module: str, outputs: int, inputs: int) -> Weight:
        order = torch.arange(outputs).view(-1, 2, 4).mT.flatten()
        codes, zeros = (
            _unpack(self.raw(f"{module}.{leaf}"), 4, outputs).T[order]
            for leaf in ("qweight", "qzeros")
        )
        scales = self.raw(f"{module}.scales").T
        groups = self._groups(f"{module}.g_idx", inputs, scales.shape[1])
        return _to_weight(codes, 4, scales, zeros, groups)


class _Gptq(_AffineFiles):
    """GPTQ. Codes are packed along the inputs, and zeros along the outputs. Bits may vary."""

    marker = "qweight"

    def _check(self, module: str) -> tuple[int, int]:
        words, outputs = self._matrix_shape(f"{module}.qweight", _PACKED_DTYPES)
        groups, zero_words = self._matrix_shape(f"{module}.qzeros", _PACKED_DTYPES)
        if (bits := 32 * zero_words // outputs) not in (2, 3, 4, 8):
            raise self.refusal(f"its {module} has {bits} bits")
        self.require(f"{module}.scales", (groups, outputs))
        self._groups(f"{module}.g_idx", 32 * words // bits, groups)
        return outputs, 32 * words // bits

    def _assemble(self, module: str, outputs: int, inputs: int) -> Weight:
        words, scales = self.raw(f"{module}.qweight"), self.raw(f"{module}.scales").T
        bits = 32 * len(words) // inputs
        zeros = self._zeros(self.raw(f"{module}.qzeros"), bits, outputs).T
        groups = self._groups(f"{module}.g_idx", inputs, scales.shape[1])
        return _to_weight(_unpack(words.T, bits, inputs), bits, scales, zeros, groups)

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        return _unpack(words, bits, outputs)


class _GptqV1(_Gptq):
    """GPTQ's first format, which stores each zero point less one."""

    def _zeros(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        if bits == 3:
            return (_unpack(words, bits, outputs) + 1) & 7
        # The ones were taken from whole words, so a zero of 0 borrowed from its neighbour.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return _unpack(words + ones, bits, outputs)


class _CompressedTensors(_AffineFiles):
    """compressed-tensors: signed codes, packed or one to a byte. 8-bit floats are dequantized."""

    marker = "weight_scale"

    def _check(self, module: str) -> tuple[int, int]:
        if f"{module}.weight_packed" in self:
            outputs, words = self._matrix_shape(f"{module}.weight_packed", _PACKED_DTYPES)
            self.require(f"{module}.weight_shape", (2,), ("I32", "I64"))
            inputs = int(self.raw(f"{module}.weight_shape")[1])
            if inputs < 1 or not 1 <= 32 * words // inputs <= 8:
                raise self.refusal(f"its {module}.weight_shape does not fit its codes")
        else:
            outputs, inputs = self._matrix_shape(f"{module}.weight", ("I8", "F8_E4M3"))
        rows = groups = 1
        if not any(self.has(f"{module}.weight_scale", shape) for shape in ((), (1,))):
            rows, groups = self._matrix_shape(f"{module}.weight_scale", FLOATS)
        if rows not in (1, outputs):
            raise self.refusal(f"its {module} has a scale for each block of rows")
        self._groups(f"{module}.weight_g_idx", inputs, groups)
        if (zeros := self.headers.get(name := f"{module}.weight_zero_point")) is not None:
            if zeros[0] in _PACKED_DTYPES:
                self.require(
                    name, (-(-rows * self._bits(module, inputs) // 32), groups), _PACKED_DTYPES
                )
            else:
                self.require(name, self.headers[f"{module}.weight_scale"][1], ("I8", "F8_E4M3"))
        return outputs, inputs

    def _bits(self, module: str, inputs: int) -> int:
        packed = self.headers.get(f"{module}.weight_packed")
        return 32 * packed[1][1] // inputs if packed else 8

    def _assemble(self, module: str, outputs: int, inputs: int) -> Weight:
        scales = torch.atleast_2d(self.raw(f"{module}.weight_scale"))
        groups = self._groups(f"{module}.weight_g_idx", inputs, scales.shape[1])
        bits = self._bits(module, inputs)
        if f"{module}.weight_packed" in self:
            codes = _unpack(self.raw(f"{module}.weight_packed"), bits, inputs)
        elif (codes := self.raw(f"{module}.weight")).is_floating_point():
            return codes.to(scales.dtype).mul_(scales[:, groups])
        else:
            codes = codes.view(torch.uint8) ^ 0x80
        zeros = torch.full(scales.shape, 2.0 ** (bits - 1))  # what packing adds to a signed code
        if f"{module}.weight_zero_point" in self:
            stored = self.raw(f"{module}.weight_zero_point")
            is_packed = stored.dtype == torch.int32
            zeros = _unpack(stored.T, bits, len(scales)).T if is_packed else zeros + stored
        return _to_weight(
            codes, bits, scales.expand(outputs, -1), zeros.expand(outputs, -1), groups
        )


def affine_reader(quantization: Mapping[str, Any]) -> type[Safetensors] | None:
    """Return the class that reads a checkpoint with this `quantization_config`, if any does."""
    method = str(quantization.get("quant_method")).lower()
    layout = str(quantization.get("checkpoint_format") or quantization.get("format") or "").lower()
    if method == "awq":
        layout = layout or str(quantization.get("version", "gemm")).lower()
        return _Awq if layout == "gemm" and quantization.get("bits", 4) == 4 else None
    if method == "gptq" and not (
        quantization.get("is_marlin_format") or quantization.get("adapter")
    ):
        return {"": _GptqV1, "gptq": _GptqV1, "gptq_v2": _Gptq}.get(layout)
    if method == "compressed-tensors" and not quantization.get("transform_config"):
        is_dense = (quantization.get("sparsity_config") or {}).get("format", "dense") == "dense"
        return _CompressedTensors if is_dense and layout in _COMPRESSED else None
    return None


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpack codes as uint8 [rows, count], from words that hold them from the lowest bit up."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        codes = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(codes, -1).flatten(1)[:, :count]
    starts, data = torch.arange(count) * bits, functional.pad(data, (0, 1))
    pairs = data[:, starts // 8].int() | data[:, starts // 8 + 1].int() << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def _to_weight(codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, groups: Tensor) -> Weight:
    """Pack codes into blocks, or dequantize them if their groups do not fill whole blocks.

    codes: [out, in]. scales and zeros: [out, groups]. groups: [in], each column's group.
    """
    ranked, order = groups.sort(stable=True)
    for run in (4 * GROUP, GROUP):
        if len(ranked) % run == 0 and torch.equal(firsts := ranked[::run], ranked[run - 1 :: run]):
            is_sorted = torch.equal(ranked, groups)
            return Quantized.from_codes(
                codes.contiguous() if is_sorted else codes[:, order],
                bits,
                scales[:, firsts].contiguous(),
                zeros[:, firsts].contiguous(),
                None if is_sorted else order,
            )
    return (codes.float() - zeros[:, groups]).mul_(scales[:, groups]).to(scales.dtype)
