"""A weighted sum of adapters, as one more adapter: peft's `cat` combination.

With the A matrices stacked and the weighted B matrices side by side, the product is the sum.
"""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError, BadRequestError, UnsupportedError, shown

from .folder import Contents
from .tensors import check_finite

MAX_PARTS = 4


def check_weights(weights: Mapping[str, float]) -> None:
    if not 1 <= len(weights) <= MAX_PARTS:
        message = f"adapter: a blend takes 1 to {MAX_PARTS} adapters, not {len(weights)}"
        raise BadRequestError(message, param="adapter")
    for name, weight in weights.items():
        if not abs(weight) <= float(np.finfo(np.float32).max):
            message = f"adapter: the weight of {shown(name)} must be finite, not {shown(weight)}"
            raise BadRequestError(message, param="adapter")


def blend_digest(parts: Iterable[tuple[str, float]]) -> str:
    """From each part's digest and weight, in any order."""
    facts = sorted((digest, float(weight)) for digest, weight in parts)
    return hashlib.sha256(f"blend {facts}".encode()).hexdigest()


def blend(parts: Mapping[str, Contents], weights: Mapping[str, float]) -> Contents:
    for name, part in parts.items():
        if extras := part.adapter.extras:
            raise UnsupportedError(
                f"adapter: only plain LoRA and rsLoRA can be blended; {shown(name)} has {extras}",
                param="adapter",
            )
    tokenizers = {
        p.tokenizer_digest: p.tokenizer_files for p in parts.values() if p.tokenizer_files
    }
    if len(tokenizers) > 1:
        raise AdapterError("its parts have different tokenizers or chat templates")
    tokenizer_digest, tokenizer_files = next(iter(tokenizers.items()), ("", {}))

    terms: dict[str, list[tuple[Lora, float]]] = {}
    for name in sorted(parts, key=lambda name: parts[name].adapter.digest):
        for module, lora in parts[name].adapter.loras.items():
            terms.setdefault(module, []).append((lora, weights[name]))
    adapter = Adapter(
        digest=blend_digest((part.adapter.digest, weights[name]) for name, part in parts.items()),
        loras={module: _concatenate(module, found) for module, found in terms.items()},
    )
    return Contents(adapter, tokenizer_files, tokenizer_digest, stamp={})


def _concatenate(module: str, terms: list[tuple[Lora, float]]) -> Lora:
    a = np.concatenate([lora.a.numpy() for lora, _ in terms], axis=-2)
    with np.errstate(over="ignore"):
        b = np.concatenate([lora.b.numpy() * np.float32(x) for lora, x in terms], axis=-1)
    check_finite(module, b)
    return Lora(torch.from_numpy(a), torch.from_numpy(b))
