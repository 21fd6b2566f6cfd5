"""Gives an adapter's tensors the names of the network that is served.

peft names a tensor after the class that was trained. A multimodal checkpoint loads under two
classes, and transformers has moved modules between versions, so one layer has several names:
`model.layers.0`, `model.language_model.layers.0` and `language_model.model.layers.0`.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from tokenline.contract import Adapter, Lora
from tokenline.errors import AdapterError, shown

from .networks import decoder_name, is_in, is_multimodal, towers

# Where multimodal classes keep their language model, and where text classes keep their layers.
_NESTED = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
_PLAIN = re.compile(r"model\.")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Naming:
    """The module names of the model that is served."""

    has_module: Callable[[str], bool]  # among those that text passes through
    decoder: str
    head: str | None
    is_multimodal: bool  # an adapter may have been trained under a class with towers
    towers: Sequence[str]
    renamed: Callable[[str], str]  # from a module's name in older versions of transformers

    @classmethod
    def of(cls, network: Any) -> Self:
        """For a transformers network, to which it keeps no reference."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        # A text class holds the language model of a multimodal family, without its towers.
        is_text_class = type(network.config).__name__.endswith("TextConfig")
        outside = towers(network)
        names = {module: name for name, module in network.named_modules()}
        modules = (name for name, _ in network.named_modules(remove_duplicate=False))
        for_text = {name for name in modules if not any(is_in(name, x) for x in outside)}
        conversions = get_model_conversion_mapping(network)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

        def renamed(module: str) -> str:
            # transformers' own table is of parameters.
            return rename_source_key(f"{module}.weight", renamings, [])[0].removesuffix(".weight")

        return cls(
            has_module=for_text.__contains__,
            decoder=decoder_name(network),
            head=names.get(network.get_output_embeddings()),
            is_multimodal=is_text_class or is_multimodal(network.config),
            towers=outside,
            renamed=renamed,
        )

    def is_for_text(self, module: str) -> bool:
        return not any(is_in(module, tower) for tower in self.towers)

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
        if self.has_module(name):
            return name
        candidates = [self.renamed(name)]
        if self.is_multimodal:
            root = _NESTED.match(name) or _PLAIN.match(name)
            rest = name[root.end() :] if root else name
            candidates.append(f"{self.decoder}.{rest}")
            if rest == "lm_head" and self.head:
                candidates.append(self.head)
        return next(filter(self.has_module, candidates), None)

    def _is_in_tower(self, name: str, is_nested: bool) -> bool:
        """For a name that fits no text module. `is_nested`: the adapter is a multimodal class's."""
        if is_nested and not _NESTED.match(name):
            return True
        return not (self.is_for_text(name) and self.is_for_text(f"model.{name}"))


def _add(module: str, first: Lora, second: Lora) -> Lora:
    """A blend's parts may spell one module differently."""
    pair = (first, second)
    is_plain = all(lora.bias is None and lora.magnitude is None for lora in pair)
    if not is_plain or len({(*lora.b.shape[:-1], lora.a.shape[-1]) for lora in pair}) > 1:
        raise AdapterError(f"it has tensors for {shown(module, 160)} under two names")
    a, b = torch.cat([first.a, second.a], dim=-2), torch.cat([first.b, second.b], dim=-1)
    return dataclasses.replace(first, a=a, b=b)
