"""A weighted sum of adapters, as one more adapter: peft's `cat` combination.

With the A matrices stacked and the weighted B matrices side by side, the product is the sum.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError, BadRequestError, UnsupportedError, shown

from .folder import GENERATION_CONFIG, AdapterContents, digest_tokenizer
from .tensors import check_finite, check_update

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
    """Return a blend's digest from each part's digest and weight. Their order does not count."""
    facts = sorted((digest, float(weight)) for digest, weight in parts)
    return hashlib.sha256(f"blend {facts}".encode()).hexdigest()


def blend(parts: Mapping[str, AdapterContents], weights: Mapping[str, float]) -> AdapterContents:
    """Build the weighted sum of `parts`. Both mappings are keyed by the parts' names."""
    invocations = {tuple(part.adapter.invocation_ids) for part in parts.values()}
    if len(invocations) > 1:
        raise UnsupportedError(
            "adapter: an activated LoRA can be blended only with others of the same invocation",
            param="adapter",
        )
    for name, part in parts.items():
        if extras := dataclasses.replace(part.adapter, invocation_ids=()).extras:
            raise UnsupportedError(
                f"adapter: only plain LoRA and rsLoRA can be blended; {shown(name)} has {extras}",
                param="adapter",
            )
    tokenizer_files = _merge_tokenizer_files([part.tokenizer_files for part in parts.values()])

    terms: dict[str, list[tuple[Lora, float]]] = {}
    for name in sorted(parts, key=lambda name: parts[name].adapter.digest):
        for module, lora in parts[name].adapter.loras.items():
            terms.setdefault(module, []).append((lora, weights[name]))
    adapter = Adapter(
        digest=blend_digest((part.adapter.digest, weights[name]) for name, part in parts.items()),
        loras={module: _concatenate(module, found) for module, found in terms.items()},
        invocation_ids=invocations.pop(),
    )
    return AdapterContents(adapter, tokenizer_files, digest_tokenizer(tokenizer_files), stamp={})


def _merge_tokenizer_files(parts: list[Mapping[str, bytes]]) -> dict[str, bytes]:
    """Return the tokenizer that the parts share, with the end tokens of all of them."""
    tokenizers = [
        {name: data for name, data in part.items() if name != GENERATION_CONFIG} for part in parts
    ]
    files = max(tokenizers, key=len)
    if any(other and other != files for other in tokenizers):
        raise AdapterError("its parts have different tokenizers or chat templates")
    configs = {part[GENERATION_CONFIG] for part in parts if GENERATION_CONFIG in part}
    if len(configs) > 1:
        end_ids = sorted({token for config in configs for token in _end_ids(config)})
        files[GENERATION_CONFIG] = json.dumps({"eos_token_id": end_ids}).encode()
    elif configs:
        files[GENERATION_CONFIG] = configs.pop()
    return dict(sorted(files.items()))


def _end_ids(generation_config: bytes) -> list[int]:
    fields = json.loads(generation_config)
    ids = fields.get("eos_token_id") if isinstance(fields, dict) else None
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def _concatenate(module: str, terms: list[tuple[Lora, float]]) -> Lora:
    a = np.concatenate([lora.a.numpy() for lora, _ in terms], axis=-2)
    with np.errstate(over="ignore"):
        b = np.concatenate([lora.b.numpy() * np.float32(weight) for lora, weight in terms], axis=-1)
    check_finite(module, b)
    check_update(module, a, b)
    return Lora(torch.from_numpy(a), torch.from_numpy(b))
