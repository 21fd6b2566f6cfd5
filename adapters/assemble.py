"""From peft's config and tensor names to an `Adapter`.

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

from .config import STACKS, Config, is_stack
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


def assemble(config: Config, arrays: Mapping[str, Array], tokenizer_digest: str) -> Adapter:
    """Takes over `arrays`, and scales some of them in place."""
    parts: dict[str, dict[str, Array]] = defaultdict(dict)
    parameters: dict[str, Tensor] = {}
    token_rows: dict[str, TokenRows] = {}
    for key, array in sorted(arrays.items()):
        name = key.removeprefix(_PREFIX)
        module, is_lora, part = name.partition(".lora_")
        if name == key:
            raise AdapterError(f"its tensor {shown(key, 160)} does not start with {_PREFIX!r}")
        if part in _LORA_PARTS:
            parts[_wrapped(config, module)][_LORA_PARTS[part]] = array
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
    untied = frozenset(filter(config.saves, (name.rpartition(".")[0] for name in parameters)))
    # The digest is of what was read, so spacing, key order and file format leave it as it is.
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
        [(key, array.shape) for key, array in _used(arrays)],
    ]
    if config.alora_invocation_tokens:
        facts.append(config.alora_invocation_tokens)
    digest = hashlib.sha256(ascii(facts).encode())
    for _, array in _used(arrays):
        digest.update(array.data)
    adapter = Adapter(
        digest=digest.hexdigest(),
        loras=loras,
        parameters=parameters,
        token_rows=token_rows,
        untied=untied,
        is_target=_target_test(config, list(loras), untied),
    )
    return _activated(adapter, config) if config.alora_invocation_tokens else adapter


def _activated(adapter: Adapter, config: Config) -> Adapter:
    """peft holds back only LoRA on linear layers; anything else would change the whole prompt."""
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


def _used(arrays: Mapping[str, Array]) -> list[tuple[str, Array]]:
    return [(key, arrays[key]) for key in sorted(arrays) if not _UNUSED.search(key)]


def _wrapped(config: Config, module: str) -> str:
    """What a pair of tensors adapts: their module, or one of its stacks of experts.

    peft wraps the experts once for each targeted stack, the first one innermost. Only the number
    of `base_layer`s in a name says which wrapper it is.
    """
    experts, *depth = module.split(".base_layer")
    names = [f"{experts}.{stack}" for stack in reversed(STACKS)]
    targeted = [name for name in names if is_stack(name) and config.targets(name)]
    return targeted[len(depth)] if len(depth) < len(targeted) and not any(depth) else module


def _lora(config: Config, module: str, parts: Mapping[str, Array]) -> Lora:
    name = shown(module, 160)
    if config.targets(module) is False:
        raise AdapterError(f"it has tensors for {name}, which its config does not target")
    is_embedding = "lora_embedding_A" in parts
    expected = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A", "lora_B"]
    expected += ["lora_B.bias"] * config.lora_bias + ["lora_magnitude_vector"] * config.use_dora
    if parts.keys() != set(expected):
        raise AdapterError(
            f"its config calls for {', '.join(expected)} in {name}, "
            f"but its weights have {', '.join(parts)}"
        )
    a, b, *vectors = (parts[part] for part in expected)
    rank = config.rank(module)
    if a.ndim != 2 or b.ndim != 2:
        raise AdapterError(f"its tensors for {name} are not those of a linear or embedding layer")
    if is_stack(module) and (vectors or is_embedding):
        raise AdapterError(f"its tensors for {name} are not plain LoRA, which experts need")
    count = max(1, len(a) // rank) if is_stack(module) else 1  # of experts
    if {len(a), b.shape[1]} != {count * rank} or any(v.shape != b.shape[:1] for v in vectors):
        shapes = ", ".join(str(array.shape) for array in (a, b, *vectors))
        raise AdapterError(f"its config gives {name} rank {rank}, but its tensors are {shapes}")
    bias, magnitude = parts.get("lora_B.bias"), parts.get("lora_magnitude_vector")
    scale = config.scale(module)
    for array in [b] if bias is None else [b, bias]:
        with np.errstate(over="ignore", invalid="ignore"):
            array *= scale
        check_finite(module, array)
    if is_stack(module):  # peft orders A's rows by expert, and B's columns by rank
        a = a.reshape(count, rank, a.shape[1])
        b = np.ascontiguousarray(b.reshape(len(b), rank, count).transpose(2, 0, 1))
    check_update(module, a, b)
    return Lora(
        torch.from_numpy(a),
        torch.from_numpy(b),
        None if bias is None else torch.from_numpy(bias),
        None if magnitude is None else torch.from_numpy(magnitude),
        is_embedding,
    )


def _token_rows(config: Config, module: str, rows: Array) -> TokenRows:
    token_ids = config.token_ids(module)
    if rows.ndim != 2 or not token_ids or len(rows) != len(token_ids):
        raise AdapterError(
            f"its config lists {len(token_ids)} trainable tokens for {shown(module, 160)}, "
            f"but their tensor has the shape {rows.shape}"
        )
    return TokenRows(token_ids, torch.from_numpy(rows))


def _target_test(
    config: Config, modules: Collection[str], saved: Collection[str]
) -> Callable[[str], bool]:
    def without_numbers(module: str) -> str:
        return re.sub(r"\.\d+\.", ".", module)

    def is_target(module: str) -> bool:
        if config.saves(module) and not is_stack(module):
            return module not in saved
        if (verdict := config.targets(module)) is not None:
            return verdict
        # Where the config leaves it to the model, all layers must be treated alike.
        return without_numbers(module) in kinds

    kinds = {without_numbers(module) for module in modules}
    return is_target
