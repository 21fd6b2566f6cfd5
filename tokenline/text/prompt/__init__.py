"""A request as the text layer has prepared it, once for all of its choices."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenline.contract import PreparedImage
from tokenline.text.constraint import Constraint
from tokenline.text.decode.parser import ReplySpec
from tokenline.text.decode.stops import StopStrings


@dataclass(frozen=True)
class ReasoningCutoff:
    """When and how a reply's reasoning is closed, if the model has not done so."""

    budget: int  # tokens of reasoning
    closing_ids: Sequence[int]
    last_closing_ids: Sequence[int]  # for a model that takes up its reasoning again
    constraint: Constraint | None  # for what follows those ids


@dataclass(frozen=True)
class Prompt:
    """A prompt's ids, with all that is needed to constrain, parse and end its replies."""

    ids: Sequence[int]  # never empty
    constraint: Constraint | None  # for the runner to enforce
    stop_strings: StopStrings
    reply_spec: ReplySpec
    ignored: Sequence[str] = ()  # fields of the request that have no effect on this model
    cutoff: ReasoningCutoff | None = None
    end_ids: frozenset[int] = frozenset()  # beside the model's own
    images: Sequence[PreparedImage] = ()  # those that `ids` has tokens for, in order
