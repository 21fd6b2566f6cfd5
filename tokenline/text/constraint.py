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

    param: str  # its field in the request, such as `tools[0].function.parameters`
    schema: Schema
    strict: bool  # refuse the request rather than leave out what a grammar cannot enforce


@dataclass(frozen=True)
class Constraint:
    """The schemas or the pattern that a reply must fit, and a function that writes their grammar.

    The compiler first relaxes each schema to what a grammar can enforce. It then calls `write_lark`
    with the relaxed schemas, in the order of `schemas`, and with `pattern` as Lark if there is one.
    That happens in another process, so `write_lark` must be picklable.
    """

    schemas: Sequence[RequestSchema]
    write_lark: Callable[..., str]
    is_plain_json: bool  # the whole reply is one JSON value, valid under the only schema
    pattern: Pattern | None = None

    @property
    def param(self) -> str:
        """The field to name for a fault of the whole grammar."""
        params = [given.param for given in (*self.schemas, self.pattern) if given]
        # Only tools give a request several schemas, or a grammar with none.
        return params[0] if len(params) == 1 else "tools"


def styled_schema(schema: Schema) -> str:
    """Return the schema as JSON, with our white-space options in place of any of the client's."""
    # Given more whitespace than this, small models pad until they run out of tokens.
    style = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return json.dumps({**schema, "x-guidance": style}, allow_nan=False)


def plain_json_lark(schemas: Sequence[Schema]) -> str:
    return f"{LARK_OPTIONS}\nstart: %json {styled_schema(schemas[0])}"


def nested_lark(lark: str) -> str:
    """Wrap a whole grammar as the body of a rule. Its names and its options stay its own."""
    return f"%lark {{\n{lark}\n}}"


def plain_pattern_lark(_: Sequence[Schema], pattern: str) -> str:
    return f"{LARK_OPTIONS}\nstart: {nested_lark(pattern)}"
