"""Builds an `Adapter` from peft's config and named tensors.

Every tensor is either used, known to play no part in inference, or the cause of a refusal.
"""

import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tokenline.contract import Adapter, Lora, TokenRows
from tokenline.errors import AdapterError, shown

from .config import EXPERT_WEIGHTS, LoraConfig, is_expert_weight
from .tensors import Array, check_finite, check_update

_PREFIX = "base_model.model."
_LORA_PARTS = {
    "A.weight": "lora_A",
    "B.weight": "lora_B",
    "B.bias": "lora_B.bias",
    "embedding_A": "lora_embedding_A",
    "embedding_B": "lora_embedding_B",
    "magnitude_vector": "lora_magnitude_vector",
    "magnitude_vector.weight": "lora_magnitude_vector",
}
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# State that only training reads, and second copies that peft saves along with an embedding.
_UNUSED = re.compile(
    r"\.(lora_velora_|lora_monteclora_|original_module\.|modules_to_save\.|tied_adapter\."
    r"|trainable_tokens_original)"
)


def assemble(config: LoraConfig, arrays: Mapping[str, Array], tokenizer_digest: str) -> Adapter:
    """Build the adapter. It keeps the memory of `arrays`, and scales some of them in place."""
    parts: dict[str, dict[str, Array]] = defaultdict(dict)
    parameters: dict[str, Tensor] = {}
    token_rows: dict[str, TokenRows] = {}
    for key, array in sorted(arrays.items()):
        name = key.removeprefix(_PREFIX)
        module, is_lora, part = name.partition(".lora_")
        if name == key:
            raise AdapterError(f"its tensor {shown(key, 160)} does not start with {_PREFIX!r}")
        if part in _LORA_PARTS:
            parts[_adapted_name(config, module)][_LORA_PARTS[part]] = array
        elif _UNUSED.search(name):
            continue
        elif is_lora:
            raise AdapterError(f"its tensor {shown(name, 160)} is of an unknown kind of LoRA")
        elif name.endswith(_TOKEN_ROWS):
            module = name.removesuffix(_TOKEN_ROWS)
            token_rows[module] = _token_rows(config, module, array)
        else:
            name = re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name)
            parameters[name] = torch.from_numpy(array)
    if not parts:
        raise AdapterError("its weights hold no LoRA tensors")
    if config.trainable_token_indices and not token_rows:
        raise AdapterError("its config sets trainable_token_indices, but it has no rows for them")

    loras = {module: _lora(config, module, found) for module, found in parts.items()}
    parameter_modules = {name.rpartition(".")[0] for name in parameters}
    untied = frozenset(module for module in parameter_modules if config.saves(module))
    adapter = Adapter(
        digest=_digest(config, arrays, token_rows, tokenizer_digest),
        loras=loras,
        parameters=parameters,
        token_rows=token_rows,
        untied=untied,
        is_target=_target_test(config, list(loras), untied),
    )
    return _activated(adapter, config) if config.alora_invocation_tokens else adapter


def _digest(
    config: LoraConfig,
    scaled_arrays: Mapping[str, Array],
    token_rows: Mapping[str, TokenRows],
    tokenizer_digest: str,
) -> str:
    """Hash the parsed adapter, so that spacing, key order and file format make no difference.

    Stored versions are checked against this digest, so it must never change for a given adapter.
    """
    used = [(key, scaled_arrays[key]) for key in sorted(scaled_arrays) if not _UNUSED.search(key)]
    # Which modules are targeted counts too, since that can be why an adapter is refused.
    targeting = [config.target_modules, config.exclude_modules, config.layers_to_transform]
    if config.target_parameters:
        targeting.append(config.target_parameters)
    facts: list[object] = [
        tokenizer_digest,
        [
            sorted(x) if isinstance(x, frozenset) else x
            for x in (*targeting, config.modules_to_save)
        ],
        [(module, tokens.token_ids) for module, tokens in token_rows.items()],
        [(key, array.shape) for key, array in used],
    ]
    if config.alora_invocation_tokens:
        facts.append(config.alora_invocation_tokens)
    digest = hashlib.sha256(ascii(facts).encode())
    for _, array in used:
        digest.update(array.data)
    return digest.hexdigest()


def _activated(adapter: Adapter, config: LoraConfig) -> Adapter:
    """Make it an activated LoRA, which applies only from its invocation tokens on.

    peft delays only LoRA on linear layers. Any other change would apply to the whole prompt, so it
    is refused.
    """
    unbiased = {name: dataclasses.replace(lora, bias=None) for name, lora in adapter.loras.items()}
    extras = dataclasses.replace(adapter, loras=unbiased).extras
    if extras or adapter.has_stacks:
        raise AdapterError(
            "its config sets alora_invocation_tokens, and an activated LoRA cannot have "
            f"{extras or 'LoRA on fused experts'}"
        )
    return dataclasses.replace(adapter, invocation_ids=tuple(config.alora_invocation_tokens))


def tensors_of(adapter: Adapter) -> Iterator[Tensor]:
    for lora in adapter.loras.values():
        yield from (x for x in (lora.a, lora.b, lora.bias, lora.magnitude) if x is not None)
    yield from adapter.parameters.values()
    yield from (tokens.rows for tokens in adapter.token_rows.values())


def _adapted_name(config: LoraConfig, module: str) -> str:
    """Return what a LoRA pair adapts: its module, or one fused weight of that module's experts.

    peft wraps the experts once for each targeted weight, the first one innermost. Only the number
    of `base_layer`s in a name says which wrapper it is.
    """
    experts, *depth = module.split(".base_layer")
    names = [f"{experts}.{weight}" for weight in reversed(EXPERT_WEIGHTS)]
    targeted = [name for name in names if is_expert_weight(name) and config.targets(name)]
    return targeted[len(depth)] if len(depth) < len(targeted) and not any(depth) else module


def _lora(config: LoraConfig, module: str, parts: Mapping[str, Array]) -> Lora:
    """Check one module's tensors against the config, and fold the LoRA scale into B."""
    name = shown(module, 160)
    if config.targets(module) is False:
        raise AdapterError(f"it has tensors for {name}, which its config does not target")
    is_embedding = "lora_embedding_A" in parts
    expected = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A", "lora_B"]
    if config.lora_bias:
        expected.append("lora_B.bias")
    if config.use_dora:
        expected.append("lora_magnitude_vector")
    if parts.keys() != set(expected):
        raise AdapterError(
            f"its config calls for {', '.join(expected)} in {name}, "
            f"but its weights have {', '.join(parts)}"
        )
    a, b, *vectors = (parts[part] for part in expected)
    rank = config.rank(module)
    if a.ndim != 2 or b.ndim != 2:
        raise AdapterError(f"its tensors for {name} are not those of a linear or embedding layer")
    if is_expert_weight(module) and (vectors or is_embedding):
        raise AdapterError(f"its tensors for {name} are not plain LoRA, which experts need")
    num_experts = max(1, len(a) // rank) if is_expert_weight(module) else 1
    # a: [num_experts * rank, in_features], b: [out_features, rank * num_experts]
    has_rank = len(a) == b.shape[1] == num_experts * rank
    if not has_rank or any(vector.shape != b.shape[:1] for vector in vectors):
        shapes = ", ".join(str(array.shape) for array in (a, b, *vectors))
        raise AdapterError(f"its config gives {name} rank {rank}, but its tensors are {shapes}")
    bias, magnitude = parts.get("lora_B.bias"), parts.get("lora_magnitude_vector")
    scale = config.scale(module)
    for array in [b] if bias is None else [b, bias]:
        with np.errstate(over="ignore", invalid="ignore"):
            array *= scale
        check_finite(module, array)
    if is_expert_weight(module):  # peft orders A's rows by expert, and B's columns by rank
        a = a.reshape(num_experts, rank, a.shape[1])
        b = np.ascontiguousarray(b.reshape(len(b), rank, num_experts).transpose(2, 0, 1))
    check_update(module, a, b)
    return Lora(
        torch.from_numpy(a),
        torch.from_numpy(b),
        None if bias is None else torch.from_numpy(bias),
        None if magnitude is None else torch.from_numpy(magnitude),
        is_embedding,
    )


def _token_rows(config: LoraConfig, module: str, rows: Array) -> TokenRows:
    token_ids = config.token_ids(module)
    if rows.ndim != 2 or not token_ids or len(rows) != len(token_ids):
        raise AdapterError(
            f"its config lists {len(token_ids)} trainable tokens for {shown(module, 160)}, "
            f"but their tensor has the shape {rows.shape}"
        )
    return TokenRows(token_ids, torch.from_numpy(rows))


def _target_test(
    config: LoraConfig, modules: Collection[str], saved: Collection[str]
) -> Callable[[str], bool]:
    """Return a test of whether the adapter should have a LoRA pair for a given module."""

    def without_numbers(module: str) -> str:
        return re.sub(r"\.\d+\.", ".", module)

    def is_target(module: str) -> bool:
        if config.saves(module) and not is_expert_weight(module):
            return module not in saved
        if (verdict := config.targets(module)) is not None:
            return verdict
        # Where the config leaves it to the model, all layers must be treated alike.
        return without_numbers(module) in kinds

    kinds = {without_numbers(module) for module in modules}
    return is_target
