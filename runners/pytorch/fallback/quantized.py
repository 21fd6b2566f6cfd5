"""Makes a checkpoint in bitsandbytes' 4 bits run in the dtype that was asked for."""

from typing import Any

import torch


def set_dtype(network: Any, dtype: torch.dtype) -> None:
    """Cast what is not quantized, which transformers leaves in the dtype of the checkpoint."""
    saved = network.dtype
    for parameter in network.parameters():
        # A quantized weight has a class of its own, and may keep its bits in a float tensor.
        if type(parameter) is torch.nn.Parameter and parameter.dtype == saved:
            parameter.data = parameter.data.to(dtype)
    for module in network.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = module.weight.quant_state.dtype = dtype
            if dtype != torch.bfloat16:  # the only dtype that this CPU kernel takes
                module.support_avx512bf16_for_cpu = False
