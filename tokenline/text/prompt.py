"""A request as the text layer has prepared it, once for all of its choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenline.text.parser import Expected
from tokenline.text.stops import StopStrings


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]  # never empty
    json_schema: Mapping[str, Any] | None  # for the runner to enforce
    stop_strings: StopStrings
    expected: Expected
