"""What a reply must look like, as the text layer hands it to the grammar compiler."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenline.request import Pattern

Schema = Mapping[str, Any]

# The model picks its own tokens even for text that the grammar fixes.
LARK_OPTIONS = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class RequestSchema:
    """One of a request's JSON schemas."""

    param: str  # where it stands, such as `tools[0].function.parameters`
    schema: Schema
    strict: bool  # refuse the request rather than leave out what a grammar cannot hold


@dataclass(frozen=True)
class Constraint:
    """A grammar that is still to be written, once it is known how much of each schema it can hold.

    `write_lark` takes those schemas, in the order of `schemas`, and then `pattern` as a grammar in
    Lark, if there is one. It can be pickled.
    """

    schemas: Sequence[RequestSchema]
    write_lark: Callable[..., str]
    is_plain_json: bool  # the whole reply is one JSON value, valid under the only schema
    pattern: Pattern | None = None

    @property
    def param(self) -> str:
        """The field to name for a fault of the whole grammar."""
        params = [given.param for given in (*self.schemas, self.pattern) if given]
        # A request has several of them, or a grammar with none, only by its tools.
        return params[0] if len(params) == 1 else "tools"


def styled(schema: Schema) -> str:
    """As JSON, with our llguidance options in place of a client's, which could loosen it."""
    # Given more whitespace than this, small models pad until they run out of tokens.
    style = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return json.dumps({**schema, "x-guidance": style}, allow_nan=False)


def plain_json_lark(schemas: Sequence[Schema]) -> str:
    return f"{LARK_OPTIONS}\nstart: %json {styled(schemas[0])}"


def nested(lark: str) -> str:
    """A whole grammar as the body of a rule. Its names and its options stay its own."""
    return f"%lark {{\n{lark}\n}}"


def plain_pattern_lark(_: Sequence[Schema], pattern: str) -> str:
    return f"{LARK_OPTIONS}\nstart: {nested(pattern)}"
