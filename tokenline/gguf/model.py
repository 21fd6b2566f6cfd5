"""Reads the files of one GGUF as a whole, and checks each metadata value as it is read."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from tokenline.errors import shown
from tokenline.gguf.header import GgufError, read_header

T = TypeVar("T")

_MAX_SIZE = 1 << 25  # of a width, a count or a context


class GgufModel:
    """A language model's metadata and its table of tensors, from all the parts of its GGUF.

    In a metadata key, `{}` stands for the architecture. A missing or absurd value is a `GgufError`.
    """

    def __init__(self, parts: Sequence[Path]) -> None:
        headers = [read_header(path) for path in parts]
        self._metadata = headers[0].metadata
        self.tensors = {name: info for header in headers for name, info in header.tensors.items()}
        self.architecture = ""
        for index, (path, header) in enumerate(zip(parts, headers, strict=True)):
            number, count = (header.metadata.get(f"split.{key}", 0) for key in ("no", "count"))
            if count not in (0, len(parts)) or number != index:
                raise GgufError(
                    f"{path.name} is not part {index + 1} of {len(parts)}, by its header; "
                    "the parts of a split GGUF end like -00001-of-00003.gguf"
                )
        if self.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise GgufError("its parts do not belong together")
        self.architecture = self.require("general.architecture", str)
        self._refuse_other_kinds()

    def __contains__(self, key: str) -> bool:
        return key.format(self.architecture) in self._metadata

    def require(self, key: str, kind: type[T]) -> T:
        key = key.format(self.architecture)
        if key not in self._metadata:
            raise GgufError(f"its metadata has no {key}")
        value: T = _checked(key, self._metadata[key], kind)
        return value

    def get(self, key: str, default: T) -> T:
        return self.require(key, type(default)) if key in self else default

    def is_list(self, key: str) -> bool:
        return isinstance(self._metadata.get(key.format(self.architecture)), list)

    def get_list(self, key: str, kind: type[T]) -> list[T]:
        """Return a list, or an empty one if the key is missing."""
        values: list[Any] = self.get(key, [])
        if values and not isinstance(values[0], kind):  # a list has items of one type
            raise GgufError(f"its {key.format(self.architecture)} is not a list of {kind.__name__}")
        return values

    def size(self, key: str) -> int:
        """Return a positive number. If each layer has its own, return the largest."""
        if (size := max(self.by_layer(key), default=0)) < 1:
            raise GgufError(f"its {key.format(self.architecture)} is {size}")
        return size

    def size_or(self, key: str, default: int) -> int:
        """Like `size`, but return `default` if the key is missing or its value is 0."""
        return (max(self.by_layer(key)) if key in self else 0) or default

    def by_layer(self, key: str) -> list[int]:
        """Return a number for each layer, whether the file has one number or a list."""
        name = key.format(self.architecture)
        if not isinstance(values := self._metadata.get(name), list):
            return [self.require(key, int)] * self.num_layers
        if len(values) < self.num_layers:
            raise GgufError(f"its {name} has fewer items than it has layers")
        return [_checked(name, value, int) for value in values[: self.num_layers]]

    @property
    def num_layers(self) -> int:
        """The number of decoder layers, without those for multi-token prediction."""
        count = self.require("{}.block_count", int) - self.get("{}.nextn_predict_layers", 0)
        if not 0 < count <= len(self.tensors):
            raise GgufError(f"it claims {count:,} layers, and has {len(self.tensors)} tensors")
        return count

    def layers_have(self, layer_tensor: str) -> list[bool]:
        """Return, for each layer, whether it has this tensor."""
        return [f"blk.{index}.{layer_tensor}" in self.tensors for index in range(self.num_layers)]

    def _refuse_other_kinds(self) -> None:
        kind = self.get("general.type", "model")
        if kind == "adapter" or "adapter.type" in self:
            raise GgufError(
                "it is an adapter; serve its base model, and name the adapter's PEFT folder in "
                "TOKENLINE_ADAPTERS"
            )
        if kind == "mmproj" or self.architecture == "clip":
            raise GgufError("it is a projector for images or sound (mmproj), not a language model")
        if kind != "model":
            raise GgufError(f"its type is {shown(kind)}, not a model")
        if any(".hadamard" in key for key in self._metadata):
            raise GgufError("its weights are rotated by a Hadamard transform")
        if self.get("{}.pooling_type", 0) or not self.get("{}.attention.causal", True):
            raise GgufError("it is an embedding model or a reranker, and does not generate text")


def _checked(key: str, value: Any, kind: type) -> Any:
    """Return a metadata value as `kind`, if it has that type and a plausible size."""
    if kind in (float, bool) and isinstance(value, int):
        value = kind(value)
    if not isinstance(value, kind):
        raise GgufError(f"its {key} is of the type {type(value).__name__}, not {kind.__name__}")
    is_absurd = isinstance(value, int) and not 0 <= value <= _MAX_SIZE and "_token_id" not in key
    if is_absurd or (isinstance(value, float) and not math.isfinite(value)):
        raise GgufError(f"its {key} is {value:,}")
    return value
