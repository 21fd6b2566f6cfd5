"""Which transformers class holds a checkpoint, and which of its modules text passes through."""

from typing import Any

import transformers
from transformers import PreTrainedConfig


def auto_class(architecture: PreTrainedConfig, *, whole: bool = False) -> Any:
    """Return the class to load with: one for text alone, unless `whole` asks for the towers too."""
    if architecture.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    has_towers = type(architecture) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    is_causal = type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if has_towers and (whole or not is_causal):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def is_multimodal(architecture: PreTrainedConfig) -> bool:
    """Return whether the config is that of a decoder with towers for images or sound."""
    text = architecture.get_text_config(decoder=True)
    return text is not architecture and not architecture.is_encoder_decoder


def is_bare(architecture: PreTrainedConfig) -> bool:
    """Return whether the model was saved from a class with no head, such as `BertModel`."""
    names = architecture.architectures or ()
    return any(name.endswith("Model") and "Head" not in name for name in names)


def why_no_text(architecture: PreTrainedConfig) -> str:
    """Explain why a checkpoint with no head to predict tokens cannot be served."""
    name = (architecture.architectures or [architecture.model_type])[0]
    if is_bare(architecture):
        return f"it is an embedding model ({name}, with no head), not a text-generation model"
    return f"it is a {name}, which is not a text-generation model"


def decoder_name(network: Any) -> str:
    """Return the module that holds the decoder's layers, such as `model.language_model`."""
    embedding = network.get_input_embeddings()  # `get_decoder` gives some networks themselves
    name: str = next((name for name, module in network.named_modules() if module is embedding), "")
    return name.rpartition(".")[0]


def towers(network: Any) -> list[str]:
    """Return the outermost modules that only images or sound pass through."""
    if not is_multimodal(network.config):
        return []
    names, head = dict(network.named_modules()), network.get_output_embeddings()
    text = [decoder_name(network), *(name for name, module in names.items() if module is head)]

    def is_outside(name: str) -> bool:
        return bool(name) and not any(is_in(name, part) or is_in(part, name) for part in text)

    return [name for name in names if is_outside(name) and not is_outside(name.rpartition(".")[0])]


def is_in(name: str, module: str) -> bool:
    """Return whether `name` is `module` or lies inside it. "" names the whole network."""
    return not module or f"{name}.".startswith(f"{module}.")
