"""The encoders whose layers are BERT's, and their names for the modules. This imports no numba."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class Family(NamedTuple):
    """Where the layers are in the base model, and where each module is in a layer."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


FAMILIES = {
    "bert": Family(),
    "camembert": Family(),
    "roberta": Family(),
    "xlm-roberta": Family(),
    "mpnet": Family(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "distilbert": Family(
        layers="transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
}


def family_of(architecture: PreTrainedConfig) -> Family | None:
    """None if the kernels do not cover the model."""
    activation = getattr(architecture, "hidden_act", getattr(architecture, "activation", None))
    is_causal = any(getattr(architecture, name, False) for name in ("is_decoder", "is_causal"))
    has_own_code = bool(getattr(architecture, "auto_map", None))
    if activation != "gelu" or is_causal or has_own_code:
        return None
    return FAMILIES.get(architecture.model_type)
