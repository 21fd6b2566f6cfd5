"""What a reply must look like, as the text layer hands it to the grammar compiler."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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

    `write_lark` takes those schemas, in the order of `schemas`. It can be pickled.
    """

    schemas: Sequence[RequestSchema]
    write_lark: Callable[[Sequence[Schema]], str]
    is_plain_json: bool  # the whole reply is one JSON value, valid under the only schema


def styled(schema: Schema) -> str:
    """As JSON, with our llguidance options in place of a client's, which could loosen it."""
    # Given more whitespace than this, small models pad until they run out of tokens.
    style = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return json.dumps({**schema, "x-guidance": style}, allow_nan=False)


def plain_json_lark(schemas: Sequence[Schema]) -> str:
    return f"{LARK_OPTIONS}\nstart: %json {styled(schemas[0])}"
