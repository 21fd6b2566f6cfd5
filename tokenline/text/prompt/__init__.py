"""A request as the text layer has prepared it, once for all of its choices."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenline.text.constraint import Constraint
from tokenline.text.decode.parser import Expected
from tokenline.text.decode.stops import StopStrings


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]  # never empty
    constraint: Constraint | None  # for the runner to enforce
    stop_strings: StopStrings
    expected: Expected
    ignored: Sequence[str] = ()  # fields of the request that have no effect on this model
