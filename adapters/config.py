"""Reads `adapter_config.json` without importing peft.

Each field of peft's config is honoured (`LoraConfig`), has no effect on inference (`NO_EFFECT`), or
is refused (`REFUSED`). Any other key is ignored, as peft ignores it: a new variant of LoRA is
recognised by its tensors.
"""

import functools
import json
import logging
import math
import re
from typing import Annotated, Any, Literal

import regex
from pydantic import (
    BaseModel,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    WrapValidator,
)

from tokenline.errors import AdapterError, first_line, shown

CONFIG_FILE = "adapter_config.json"
NO_EFFECT = {
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",  # peft corrects it for each layer
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "monteclora_config",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "velora_config",
}
REFUSED = {
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "repeating the base model's layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
# Other libraries that write an `adapter_config.json`, by a key that only theirs has.
_OTHER_LIBRARIES = {
    "lora_parameters": "mlx-lm",
    "fine_tune_type": "mlx-lm",
    "lora_layers": "mlx-lm",
    "rank": "mlx-vlm",
    "model_class": "AdapterHub's adapters library",
}
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
EXPERT_WEIGHTS = (
    "gate_up_proj",
    "down_proj",
)  # the weights of fused experts, in their module's order
PATTERN_SECONDS = 2.0  # of the whole process's CPU time, for one module's name
MAX_UNROLLED_PATTERN = 200_000  # characters
logger = logging.getLogger("tokenline")


def _check_pattern(value: Any, validate: Any) -> Any:
    checked = validate(value)
    try:
        re.compile(checked)  # peft's dialect
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{shown(checked)} is not a regular expression: {error}") from None
    if "#" in checked or _unrolled_length(checked) > MAX_UNROLLED_PATTERN:
        raise ValueError(f"{shown(checked)} has a comment, or repeats too much")
    return checked


def _unrolled_length(pattern: str) -> float:
    """Return an upper bound on a pattern's length once `regex` has written out its repeats."""
    compact = "".join(pattern.split())  # a verbose pattern may have spaces anywhere
    counts = [float(count) + 1 for count in re.findall(r"\{(\d+)", compact)]
    return len(pattern) * math.prod([*counts, *[2.0] * compact.count(")+")])


Pattern = Annotated[str, WrapValidator(_check_pattern)]
TokenIds = list[NonNegativeInt]


class LoraConfig(BaseModel, frozen=True):
    """The fields that decide the output, with peft's defaults and its rules for matching names."""

    peft_type: str
    init_lora_weights: bool | str = True
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[Pattern, PositiveInt] = {}
    alpha_pattern: dict[Pattern, FiniteFloat] = {}
    target_modules: Pattern | frozenset[str] | None = None
    target_parameters: frozenset[str] = frozenset()
    exclude_modules: Pattern | frozenset[str] = frozenset()
    layers_to_transform: int | frozenset[int] = frozenset()
    layers_pattern: Pattern | list[Pattern] = []
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: frozenset[str] = frozenset()
    trainable_token_indices: TokenIds | dict[str, TokenIds] = []
    ensure_weight_tying: bool = False
    alora_invocation_tokens: TokenIds = []

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, self._name_to_match(module), self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, self._name_to_match(module), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Return whether the module is one of `modules_to_save`, or lies inside one."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def token_ids(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((ids for name, ids in indices.items() if f".{module}".endswith(f".{name}")), [])

    def targets(self, module: str) -> bool | None:
        """Return whether peft gives the module a LoRA pair, or None if the base model decides."""
        if is_expert_weight(module):
            return _matches(self.target_parameters, module)
        if self._name_to_match(module) != module:
            return True
        targets = self.target_modules
        if _matches(self.exclude_modules, module) or self.saves(module):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if not _matches(targets, module):
            is_outside_layers = not re.search(r"\.\d+\.", module)
            return None if self.ensure_weight_tying and is_outside_layers else False
        return isinstance(targets, str) or module in targets or self._is_in_chosen_layer(module)

    def _name_to_match(self, module: str) -> str:
        """Return the module's name, or that of its weight if `target_parameters` has it."""
        weight = f"{module}.weight"
        return weight if _matches(self.target_parameters, weight) else module

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen, pattern = self.layers_to_transform, self.layers_pattern
        layers = {chosen} if isinstance(chosen, int) else chosen
        if not layers:
            return True
        # The layer's number follows the name of a list of layers: a given name, or else any.
        list_names = [pattern] if pattern and isinstance(pattern, str) else pattern
        for prefix in [rf"(?:^|.*?\.){name}" for name in list_names] or [r".*?\.[^.]*"]:
            if (found := _match(prefix + r"\.(?P<layer>\d+)\.", module)) and found["layer"]:
                return int(found["layer"]) in layers
        return False


def is_expert_weight(name: str) -> bool:
    """Return whether the name is that of a fused tensor that holds a weight of every expert."""
    return name.endswith(tuple(f".experts.{stack}" for stack in EXPERT_WEIGHTS))


# A `rank_pattern` may name every module, which is more than the libraries' own caches hold.
@functools.lru_cache(maxsize=2048)
def _compiled(pattern: str) -> regex.Pattern[str]:
    re.compile(pattern)  # what peft would reject raises `re.error` here too
    return regex.compile(pattern)


def _match(pattern: str, module: str, *, whole: bool = False) -> regex.Match[str] | None:
    """Match with a time limit and without the GIL, because a pattern may come from an upload."""
    try:
        match = _compiled(pattern).fullmatch if whole else _compiled(pattern).match
        return match(module, timeout=PATTERN_SECONDS, concurrent=True)
    except TimeoutError:
        raise AdapterError(f"its config's pattern {shown(pattern)} takes too long") from None
    except regex.error as error:
        raise AdapterError(f"its config's pattern {shown(pattern)} is not valid: {error}") from None


def _matches(names: str | frozenset[str], module: str) -> bool:
    """Match as peft does: a string is a pattern for the whole name, and a set holds suffixes."""
    if isinstance(names, str):
        return _match(names, module, whole=True) is not None
    while module and module not in names:
        module = module.partition(".")[2]
    return bool(module)


def _by_pattern(values: dict[str, Any], module: str, default: float) -> float:
    """Look a module up in `rank_pattern` or `alpha_pattern`. The first key that matches counts."""
    found = (value for key, value in values.items() if _match(rf"(.*\.)?({key})$", module))
    return next(found, default)


def parse_json(name: str, data: bytes) -> Any:
    try:
        return json.loads(data)  # given bytes, it detects UTF-16 and byte order marks
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"its {name} is not valid JSON: {first_line(error)}") from None


@functools.lru_cache(maxsize=16)  # adapters from one training recipe share their config
def parse_config(data: bytes) -> LoraConfig:
    """Read the bytes of an `adapter_config.json`, or raise `AdapterError`."""
    fields = parse_json(CONFIG_FILE, data)
    if not isinstance(fields, dict):
        raise AdapterError(f"its {CONFIG_FILE} is not a JSON object")
    if not fields.get("peft_type"):
        kind = next((kind for key, kind in _OTHER_LIBRARIES.items() if key in fields), None)
        cause = f"it was saved by {kind}" if kind else f"its {CONFIG_FILE} has no peft_type"
        raise AdapterError(f"{cause}, and only adapters in peft's format are supported")
    if str(method := fields.get("peft_type")).upper() != "LORA":
        raise AdapterError(f"its peft_type is {shown(method)}, and only LORA is supported")
    for name, feature in REFUSED.items():
        if fields.get(name):
            raise AdapterError(f"its config sets {name}, and {feature} is not supported")
    try:
        config = LoraConfig(**{name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        raise AdapterError(f"its config has {name}={shown(fields[name])}: {reason}") from None
    _check_init(config.init_lora_weights)
    for target in sorted(config.target_parameters):
        if target.rpartition(".")[2] not in ("weight", *EXPERT_WEIGHTS):
            raise AdapterError(
                f"its target_parameters has {shown(target)}, and only a linear layer's weight "
                f"and the experts' {' and '.join(EXPERT_WEIGHTS)} are supported"
            )
    for name in fields.keys() - LoraConfig.model_fields.keys() - NO_EFFECT:
        if fields[name]:
            logger.warning("An adapter's config sets %s, which is not known here.", shown(name))
    return config


def _check_init(method: bool | str) -> None:
    if isinstance(method, bool) or method.lower() in _INITS_THAT_KEEP_THE_BASE:
        return
    cause = "is not known here, and may have changed the base model's weights"
    if method.lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        cause = "changed the base model's weights"
        if method.lower() != "loftq":
            cause += "; save it with peft's path_initial_model_for_weight_conversion"
    raise AdapterError(f"its init_lora_weights={shown(method)} {cause}")
