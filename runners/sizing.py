"""What a model will take of a device's memory, estimated before any weight is read."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tokenline.contract import RunnerConfig

LEAST_CONTEXT = 2048  # a context that was not asked for shrinks to fit, but less is of little use
_WEIGHT_FILES = ("*.gguf", "model*.safetensors", "*.safetensors", "*.bin")


class Need(NamedTuple):
    """One use of memory, and the settings that would make it smaller."""

    name: str
    size_bytes: int
    remedy: str


def shortfall(needs: Sequence[Need], room_bytes: int, place: str) -> str | None:
    """Explain in one line which of `needs` is the first to find no room, or return None."""
    needs = [need for need in needs if need.size_bytes]
    taken = 0
    for need in needs:
        taken += need.size_bytes
        if taken > room_bytes:
            sizes = ", ".join(f"{each.name} {gib(each.size_bytes)}" for each in needs)
            return (
                f"There is no room for {need.name} in the {gib(room_bytes)} {place} "
                f"(estimated: {sizes}); {need.remedy}"
            )
    return None


def gib(size_bytes: float) -> str:
    size = size_bytes / (1 << 30)
    return f"{size:.1f} GiB" if size >= 1 else f"{size:.2f} GiB"


def stored_bytes(folder: Path) -> int:
    """Return the size of the weight files. If they come in several formats, count only one."""
    for pattern in _WEIGHT_FILES:
        if files := list(folder.glob(pattern)):
            return sum(file.stat().st_size for file in files)
    return 0


def stored_itemsize(architecture: Any) -> int:
    dtype = getattr(architecture, "dtype", None)
    return dtype.itemsize if isinstance(dtype, torch.dtype) else 2


def loaded_bytes(folder: Path, architecture: Any, itemsize: float) -> int:
    """Estimate the weights in memory, at `itemsize` bytes each. Quantized ones stay as stored."""
    if getattr(architecture, "quantization_config", None):
        return stored_bytes(folder)
    return int(stored_bytes(folder) * itemsize / stored_itemsize(architecture))


def kv_bytes(architecture: Any, num_tokens: int, itemsize: int) -> int:
    """Estimate one sequence's KV cache, without states. Return 0 if the config does not say."""
    text = architecture.get_text_config(decoder=True)
    # transformers raises RuntimeError for a size that differs from layer to layer.
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, ZeroDivisionError):
        if latent := getattr(text, "kv_lora_rank", None):
            width = latent + text.qk_rope_head_dim
        else:
            num_heads = text.num_attention_heads
            head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
            width = 2 * head_dim * (getattr(text, "num_key_value_heads", None) or num_heads)
        window = min(num_tokens, getattr(text, "sliding_window", None) or num_tokens)
        kept = {"full_attention": num_tokens, "sliding_attention": window}
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        return int(sum(kept.get(kind, 0) for kind in kinds) * width * itemsize)
    return 0


def kv_need(config: RunnerConfig, architecture: Any, itemsize: int, num_shards: int = 1) -> Need:
    """Return the KV budget that was set, or else what one sequence takes on each device."""
    if config.kv_cache_bytes:
        return Need("the KV cache", int(config.kv_cache_bytes), "lower TOKENLINE_KV_CACHE_BYTES")
    num_tokens = config.max_model_len or LEAST_CONTEXT
    size_bytes = kv_bytes(architecture, num_tokens, itemsize) // num_shards
    return Need(f"a context of {num_tokens:,} tokens", size_bytes, "lower TOKENLINE_MAX_MODEL_LEN")
