"""Saves a tiny model as AWQ, GPTQ or compressed-tensors do."""

import copy

import numpy as np
import torch
from safetensors.torch import save_file

FORMS = {
    "awq": {"method": "awq"},
    "gptq": {"method": "gptq"},
    "gptq, version 2": {"method": "gptq", "layout": "gptq_v2"},
    "gptq, act-order": {"method": "gptq", "group": 32, "is_shuffled": True},
    "gptq, 2 bits": {"method": "gptq", "bits": 2},
    "gptq, 3 bits": {"method": "gptq", "bits": 3, "group": 64},
    "gptq, 8 bits": {"method": "gptq", "bits": 8},
    "gptq, widened": {"method": "gptq", "group": 16},
    "compressed": {"layout": "pack-quantized"},
    "compressed, symmetric": {"layout": "pack-quantized", "is_symmetric": True, "bits": 8},
    "compressed, act-order": {"layout": "pack-quantized", "group": 64, "is_shuffled": True},
    "compressed, bytes": {"layout": "int-quantized", "bits": 8, "group": None},
    "compressed, floats, widened": {"layout": "float-quantized", "bits": 8, "group": None},
}


def pack(codes, bits):
    """Each row as a stream of bits, lowest first, in int32 words."""
    stream = np.unpackbits(codes.byte().numpy()[..., None], -1, count=bits, bitorder="little")
    data = np.packbits(stream.reshape(len(codes), -1), -1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(data).view(np.int32))


@torch.no_grad()
def save_affine(folder, model, method="compressed-tensors", layout=None, bits=4, **options):
    """Rounds the layers' matrices of `model` in place, and returns the tensors that it saved."""
    tensors = {}
    for name, weight in _by_module(model).items():
        if name.endswith("_proj.weight"):
            parts = _quantize(weight, method, layout, bits, **options)
            tensors |= {name.removesuffix("weight") + leaf: x for leaf, x in parts.items()}
        else:
            tensors[name] = weight
    config = copy.deepcopy(model.config)
    config.quantization_config = {"quant_method": method, "bits": bits, "format": layout}
    config.save_pretrained(folder)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def _by_module(model):
    """Views of the parameters, with modules for each expert."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        experts, _, stack = name.rpartition(".")
        if not experts.endswith(".experts"):
            tensors[name] = tensor
            continue
        modules = stack.removesuffix("_proj").split("_")
        for index, expert in enumerate(tensor):
            for module, part in zip(modules, expert.chunk(len(modules)), strict=True):
                tensors[f"{experts}.{index}.{module}_proj.weight"] = part
    return tensors


def _quantize(weight, method, layout, bits, group=128, is_shuffled=False, is_symmetric=False):
    (outputs, inputs), middle = weight.shape, 2 ** (bits - 1)
    groups = torch.arange(inputs) // (group or inputs)
    if is_shuffled:  # alike for all matrices of one width, as for those of one input
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    size = outputs, int(groups.max()) + 1
    scales = (torch.rand(size) + 1) * weight.std() * 2 / middle
    if layout == "float-quantized":
        codes = (weight / scales).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * scales)
        return {"weight": codes, "weight_scale": scales}
    zeros = torch.full(size, middle) if is_symmetric else middle + torch.randint(-1, 2, size)
    if method == "gptq":
        zeros[5, 0] = 0  # which the first format has no room for
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * middle - 1)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])

    if method == "awq":
        order = (
            torch.arange(0, outputs, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        ).flatten()
        words, zero_words = (pack(each[order].T, 4) for each in (codes, zeros))
        return {"qweight": words, "qzeros": zero_words, "scales": scales.T}
    if method == "gptq":
        zero_words = pack(zeros.T, bits)
        if layout is None:
            ones = pack(torch.ones_like(zeros.T), bits)
            zero_words = pack((zeros.T - 1) % 8, 3) if bits == 3 else zero_words - ones
        words = pack(codes, bits).T
        return {"qweight": words, "qzeros": zero_words, "scales": scales.T, "g_idx": groups.int()}
    if layout == "int-quantized":
        signed, zeros = ((each - middle).to(torch.int8) for each in (codes, zeros))
        return {"weight": signed, "weight_scale": scales, "weight_zero_point": zeros}
    return {
        "weight_packed": pack(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
        **({} if is_symmetric else {"weight_zero_point": pack(zeros.T, bits).T}),
        **({"weight_g_idx": groups.int()} if is_shuffled else {}),
    }
