"""The layouts in which checkpoints store experts. A graph has one: [experts, out, in]."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops import ClampedSwiglu, Experts
from .files import TensorFiles, Weight, as_tensor, join_rows

ExpertReader = Callable[[int], Weight]  # one expert's part of a tensor, by the expert's index

# Where each expert has modules of its own: those that make up a stacked tensor, in each spelling.
_MODULES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}
_MXFP4_BLOCK = 32  # numbers that share an exponent
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits; the fourth is the sign


def expert_readers(files: TensorFiles, op: Experts) -> dict[str, ExpertReader]:
    """Return a reader for each of the stacked tensors of `op`, or raise `NotCoveredError`."""
    is_gpt_oss = isinstance(op.function, ClampedSwiglu)
    readers = {}
    for name, shape in op.tensors.items():
        if name == op.expert_scales:
            continue
        if files.is_gguf:
            readers[name] = _gguf_reader(files, name, shape)
        else:
            read = _safetensors_reader(files, name, shape, is_gpt_oss)
            is_interleaved = is_gpt_oss and name.startswith(f"{op.name}.gate_up_proj")
            readers[name] = _gate_first(read) if is_interleaved else read
    return readers


def _gguf_reader(files: TensorFiles, name: str, shape: tuple[int, ...]) -> ExpertReader:
    """A GGUF has the graph's layout, but may keep the gate and up in a stack each."""
    stacks = [name]
    if "gate_up" in name and name not in files:
        stacks = [name.replace("gate_up", half) for half in ("gate", "up")]
    for stack in stacks:
        files.require(stack, (shape[0], shape[1] // len(stacks), *shape[2:]))
    return lambda index: join_rows([files.expert(stack, index) for stack in stacks])


def _safetensors_reader(
    files: TensorFiles, name: str, shape: tuple[int, ...], is_gpt_oss: bool
) -> ExpertReader:
    if len(shape) == 2:  # biases
        files.require(name, shape)
        return lambda index: files.expert(name, index)
    count, outputs, inputs = shape
    if f"{name}_blocks" in files and inputs % _MXFP4_BLOCK == 0:
        blocks = count, outputs, inputs // _MXFP4_BLOCK
        files.require(f"{name}_blocks", (*blocks, _MXFP4_BLOCK // 2), ("U8",))
        files.require(f"{name}_scales", blocks, ("U8",))
        pair = f"{name}_blocks", f"{name}_scales"
        return lambda index: _dequantize_mxfp4(*(files.tensor(each)[index] for each in pair))

    experts, _, leaf = name.rpartition(".")
    for modules in _MODULES[leaf]:
        if f"{experts}.0.{modules[0]}.weight" in files:
            parts = [[f"{experts}.{i}.{module}.weight" for module in modules] for i in range(count)]
            for names in parts:
                for part in names:
                    files.require(part, (outputs // len(modules), inputs))
            return lambda index: join_rows([files[part] for part in parts[index]])

    # gpt-oss always has its inputs first, even where that is a square. Qwen3-VL may have.
    transposed = count, inputs, outputs
    if is_gpt_oss or (not files.has(name, shape) and files.has(name, transposed)):
        files.require(name, transposed)
        return lambda index: files.tensor(name)[index].T.contiguous()
    files.require(name, shape)
    return lambda index: files.expert(name, index)


def _gate_first(read: ExpertReader) -> ExpertReader:
    """Reorder outputs that alternate between gate and up, so that all of the gate's come first."""
    return lambda index: as_tensor(read(index)).unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)


def _dequantize_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    """Return bfloat16, which holds MXFP4 exactly. codes: [out, blocks, 16], low 4 bits first."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    pairs = torch.cartesian_prod(values, values).flip(1)  # [256, 2], by byte
    numbers = pairs.index_select(0, codes.flatten().int()).view(*exponents.shape, _MXFP4_BLOCK)
    return numbers.mul_(torch.exp2(exponents.float() - 127)[..., None]).flatten(1).bfloat16()
