"""transformers' own network with a quantized checkpoint's values, for `tokenline check`."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from ..models import build_graph
from ..ops import NotCoveredError
from .checkpoint import Checkpoint
from .files import copy_rows
from .safetensors import text_name


def quantized_checkpoint(folder: Path, architecture: PreTrainedConfig) -> Checkpoint | None:
    """Open a GGUF, AWQ, GPTQ or compressed-tensors model that a family covers, or return None."""
    try:
        checkpoint = Checkpoint(folder, build_graph(architecture))
    except NotCoveredError:
        return None
    return checkpoint if checkpoint.is_quantized else None


@torch.no_grad()
def widened_network(
    auto_class: Any, architecture: PreTrainedConfig, checkpoint: Checkpoint, dtype: torch.dtype
) -> Any:
    """Build the network on the CPU, with dequantized weights. Its towers are left uninitialised."""
    config = copy.deepcopy(architecture)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
        each.tie_word_embeddings = checkpoint.is_tied
    with no_init_weights():
        network = auto_class.from_config(config, dtype=dtype)
    network.tie_weights()
    for own_name, tensor in network.state_dict().items():
        if (name := text_name(own_name)) not in checkpoint:
            continue
        if ".experts." not in name:
            copy_rows(tensor, checkpoint.stored(name))
            continue
        for index, target in enumerate(tensor):
            part = checkpoint.expert(name, index)
            target.copy_(_as_gpt_oss(name, part) if config.model_type == "gpt_oss" else part)
    return network


def _as_gpt_oss(name: str, part: Tensor) -> Tensor:
    """Put an expert in gpt-oss's layout: inputs first, with gate and up alternating."""
    if "gate_up_proj" in name:
        part = torch.stack(part.chunk(2), 1).flatten(0, 1)
    return part.t()
