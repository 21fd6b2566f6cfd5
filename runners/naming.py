"""Gives an adapter's tensors the names of the network that is served.

peft names a tensor after the class that was trained. A multimodal checkpoint loads under two
classes, and transformers has moved modules between versions, so one layer has several names:
`model.layers.0`, `model.language_model.layers.0` and `language_model.model.layers.0`.
"""

import dataclasses
import re
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError, shown

from .networks import decoder_name, is_in, is_multimodal, towers

# Where multimodal classes keep their language model, and where text classes keep their layers.
_NESTED = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
_PLAIN = re.compile(r"model\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Naming:
    """The module names of one transformers network. It keeps no reference to the network."""

    def __init__(self, network: Any) -> None:
        # A text class holds the language model of a multimodal family, without its towers.
        is_text_class = type(network.config).__name__.endswith("TextConfig")
        self._is_multimodal = is_text_class or is_multimodal(network.config)
        self._towers = towers(network)
        self._decoder = decoder_name(network)
        names = {module: name for name, module in network.named_modules()}
        self._head = names.get(network.get_output_embeddings())
        modules = network.named_modules(remove_duplicate=False)
        self._modules = {name for name, _ in modules if self.is_for_text(name)}
        conversions = get_model_conversion_mapping(network)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def is_for_text(self, module: str) -> bool:
        return not any(is_in(module, tower) for tower in self._towers)

    def translate(self, adapter: Adapter) -> Adapter:
        """Tensors for towers are left out. A name that fits nothing stays, to be refused."""
        owners = (name.rpartition(".")[0] for name in adapter.parameters)
        saved = {*adapter.loras, *adapter.token_rows, *owners}
        is_nested = any(map(_NESTED.match, saved))
        served = {
            name: found or name
            for name in sorted(saved)
            if (found := self._find(name)) or not self._is_in_tower(name, is_nested)
        }
        spellings = {_NUMBER.sub("{}", new): _NUMBER.sub("{}", old) for old, new in served.items()}
        is_renamed = any(old != new for old, new in served.items())

        def is_target(module: str) -> bool:
            """The config is in the adapter's spelling, known only for the layers it has."""
            if not self.is_for_text(module):
                return False
            if not is_renamed:
                return adapter.is_target(module)
            spelling, numbers = spellings.get(_NUMBER.sub("{}", module)), _NUMBER.findall(module)
            if spelling is None or spelling.count("{}") != len(numbers):
                return False
            return adapter.is_target(spelling.format(*numbers))

        loras: dict[str, Lora] = {}
        for name, lora in adapter.loras.items():
            if new := served.get(name):
                loras[new] = _add(new, loras[new], lora) if new in loras else lora
        parameters = {}
        for name, tensor in adapter.parameters.items():
            module, dot, leaf = name.rpartition(".")
            if module in served:
                parameters[served[module] + dot + leaf] = tensor
        return dataclasses.replace(
            adapter,
            loras=loras,
            token_rows={served[k]: rows for k, rows in adapter.token_rows.items() if k in served},
            parameters=parameters,
            untied=frozenset(served[name] for name in adapter.untied if name in served),
            is_target=is_target,
        )

    def _find(self, name: str) -> str | None:
        if name in self._modules:
            return name
        # transformers' own table is of parameters.
        converted = rename_source_key(f"{name}.weight", self._renamings, [])[0]
        candidates = [converted.removesuffix(".weight")]
        if self._is_multimodal:
            root = _NESTED.match(name) or _PLAIN.match(name)
            rest = name[root.end() :] if root else name
            candidates.append(f"{self._decoder}.{rest}")
            if rest == "lm_head" and self._head:
                candidates.append(self._head)
        return next((each for each in candidates if each in self._modules), None)

    def _is_in_tower(self, name: str, is_nested: bool) -> bool:
        """For a name that fits no text module. `is_nested`: the adapter is a multimodal class's."""
        if is_nested and not _NESTED.match(name):
            return True
        return not (self.is_for_text(name) and self.is_for_text(f"model.{name}"))


def _add(module: str, first: Lora, second: Lora) -> Lora:
    """A blend's parts may spell one module differently."""
    pair = (first, second)
    is_plain = all(lora.bias is None and lora.magnitude is None for lora in pair)
    if not is_plain or len({(lora.b.shape[0], lora.a.shape[1]) for lora in pair}) > 1:
        raise AdapterError(f"it has tensors for {shown(module, 160)} under two names")
    a, b = torch.cat([first.a, second.a]), torch.cat([first.b, second.b], dim=1)
    return dataclasses.replace(first, a=a, b=b)
