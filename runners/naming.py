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
    """Translates an adapter's module names into those of the model that is served."""

    has_module: Callable[[str], bool]  # among those that text passes through
    has_tower_module: Callable[[str], bool] = frozenset[str]().__contains__
    decoder: str
    head: str | None
    is_multimodal: bool  # an adapter may have been trained under a class with towers
    towers: Sequence[str]
    renamed: Callable[[str], str]  # from a module's name in older versions of transformers

    @classmethod
    def of(cls, network: Any) -> Self:
        """Read the names of a transformers network. The result keeps no reference to it."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        # A text class holds the language model of a multimodal family, without its towers.
        is_text_class = type(network.config).__name__.endswith("TextConfig")
        outside = towers(network)
        names = {module: name for name, module in network.named_modules()}
        modules = {name for name, _ in network.named_modules(remove_duplicate=False)}
        for_text = {name for name in modules if not any(is_in(name, tower) for tower in outside)}
        conversions = get_model_conversion_mapping(network)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

        def renamed(module: str) -> str:
            # transformers' own table is of parameters.
            return rename_source_key(f"{module}.weight", renamings, [])[0].removesuffix(".weight")

        return cls(
            has_module=for_text.__contains__,
            has_tower_module=(modules - for_text).__contains__,
            decoder=decoder_name(network),
            head=names.get(network.get_output_embeddings()),
            is_multimodal=is_text_class or is_multimodal(network.config),
            towers=outside,
            renamed=renamed,
        )

    def is_for_text(self, module: str) -> bool:
        return not any(is_in(module, tower) for tower in self.towers)

    def translate(self, adapter: Adapter) -> Adapter:
        """Return the adapter with the served model's names, and without its tensors for towers.

        A name that fits no module stays as it is, so that a later check can refuse it.
        """
        owners = (name.rpartition(".")[0] for name in adapter.parameters)
        saved = {*adapter.loras, *adapter.token_rows, *owners}
        is_nested = any(map(_NESTED.match, saved))
        served: dict[str, str] = {}  # the served model's name for each of the adapter's
        for name in sorted(saved):
            if found := self._find(name):
                served[name] = found
            elif not self._is_in_tower(name, is_nested):
                served[name] = name
        # The way back, with `{}` in place of each layer's number.
        spellings = {_NUMBER.sub("{}", new): _NUMBER.sub("{}", old) for old, new in served.items()}
        is_renamed = any(old != new for old, new in served.items())

        def is_target(module: str) -> bool:
            """Ask the adapter's config about a served module, in the adapter's own spelling."""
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

    def tower_part(self, adapter: Adapter) -> Adapter | None:
        """The tensors that `translate` leaves out, or None if they cannot change an image."""
        is_nested = any(map(_NESTED.match, [*adapter.loras, *adapter.parameters]))

        def served(module: str) -> str | None:
            if self._find(module) or not self._is_in_tower(module, is_nested) or "audio" in module:
                return None
            spellings = (module, self.renamed(module), f"model.{module}")
            return next(filter(self.has_tower_module, spellings), module)

        # Training on text alone leaves a tower's LoRA as it began, with B at zero.
        loras = {
            name: lora
            for module, lora in adapter.loras.items()
            if (name := served(module))
            and (lora.b.any() or lora.magnitude is not None or lora.bias is not None)
        }
        parameters = {}
        for full_name, tensor in adapter.parameters.items():
            module, _, leaf = full_name.rpartition(".")
            if name := served(module):
                parameters[f"{name}.{leaf}"] = tensor
        if not (loras or parameters):
            return None
        return Adapter(digest=adapter.digest, loras=loras, parameters=parameters)

    def _find(self, name: str) -> str | None:
        """Return the served text module that an adapter means by `name`, if there is one."""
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
        """Return whether a name that fits no text module belongs to a tower.

        `is_nested` says that the adapter was trained under a multimodal class.
        """
        if is_nested and not _NESTED.match(name):
            return True
        return not (self.is_for_text(name) and self.is_for_text(f"model.{name}"))


def _add(module: str, first: Lora, second: Lora) -> Lora:
    """Add two LoRAs of one module, which the parts of a blend have spelled differently."""
    pair = (first, second)
    is_plain = all(lora.bias is None and lora.magnitude is None for lora in pair)
    if not is_plain or len({(*lora.b.shape[:-1], lora.a.shape[-1]) for lora in pair}) > 1:
        raise AdapterError(f"it has tensors for {shown(module, 160)} under two names")
    a, b = torch.cat([first.a, second.a], dim=-2), torch.cat([first.b, second.b], dim=-1)
    return dataclasses.replace(first, a=a, b=b)
