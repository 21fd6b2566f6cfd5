"""Takes a tool's JSON schema apart, for the formats that do not write arguments as JSON.

What comes out may allow less than the schema does, but never more. Where that cannot be done,
`NeedsJsonError` is raised, and the format falls back on JSON, which the grammar engine enforces.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from tokenline.text.constraint import Schema

KEY = r"[A-Za-z0-9_.-]+"  # fits between the tags of any format

_MAX_CHOICES = 64
_MAX_REFERENCES = 16  # in a row
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}


class NeedsJsonError(Exception):
    """The schema cannot be stated in a format's own syntax."""


@dataclass(frozen=True)
class Member:
    """One property of an object's schema."""

    key: str | None  # None stands for any number of keys of the model's choosing
    schema: Any
    is_required: bool = False


class ToolSchema:
    """The parameters of one tool. Its methods take `root`, or any schema inside it.

    `root` comes from the grammar compiler, so it is well formed, and refers only to its `$defs`.
    """

    def __init__(self, root: Schema) -> None:
        self.root = root

    def choices(self, node: Any, depth: int = 0) -> list[Schema]:
        """Expand `node` into alternatives that each have one `type` and no combinator."""
        if node is False:
            return []
        if depth > _MAX_REFERENCES or not (node is True or isinstance(node, Mapping)):
            raise NeedsJsonError
        rest = {} if node is True else {k: v for k, v in node.items() if k != "$defs"}
        if "$ref" in rest:
            options = [_merged(resolve(self.root, rest.pop("$ref")), rest)]
        elif "allOf" in rest:
            options = [_merged(*rest.pop("allOf"), rest)]
        elif "anyOf" in rest:
            branches = rest.pop("anyOf")
            options = [_merged(branch, rest) for branch in branches]
        else:
            return _by_type(rest)
        choices = [choice for option in options for choice in self.choices(option, depth + 1)]
        if len(choices) > _MAX_CHOICES:
            raise NeedsJsonError
        return choices

    def members(self, node: Any) -> list[Member]:
        """Return an object's members. If it lists properties, no others are offered."""
        choices = self.choices(node)
        if len(choices) != 1:
            raise NeedsJsonError
        [schema] = choices
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        is_plain = not {"patternProperties", "minProperties", "maxProperties", "enum"} & {*schema}
        has_plain_keys = all(re.fullmatch(KEY, key) for key in properties)
        if not (is_plain and has_plain_keys and required <= properties.keys()):
            raise NeedsJsonError
        if not properties:
            others = schema.get("additionalProperties", True)
            return [] if others is False else [Member(None, others)]
        return [Member(key, value, key in required) for key, value in properties.items()]

    def standalone(self, nodes: Sequence[Any]) -> Schema:
        """Return a whole schema that allows any of `nodes`, with what they refer to."""
        schema = {"anyOf": list(nodes)}
        has_references = "$defs" in self.root and '"$ref"' in json.dumps(schema)
        return {**schema, "$defs": self.root["$defs"]} if has_references else schema


def resolve(root: Schema, reference: Any) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str):
        return None
    document, _, pointer = reference.partition("#")
    if document not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    node: Any = root
    for step in pointer.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return node


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def _merged(*schemas: Any) -> Schema:
    """Return one schema that says what all of them say, provided that they do not overlap."""
    merged: dict[str, Any] = {}
    for schema in schemas:
        if schema is True:
            continue
        if not isinstance(schema, Mapping):
            raise NeedsJsonError
        shared = merged.keys() & schema.keys()
        both_list_keys = _OBJECT_KEYWORDS & merged.keys() and _OBJECT_KEYWORDS & schema.keys()
        if both_list_keys or any(merged[key] != schema[key] for key in shared):
            raise NeedsJsonError
        merged |= schema
    return merged


def _by_type(schema: dict[str, Any]) -> list[Schema]:
    """Split a schema that allows several types into one schema for each."""
    declared = schema.get("type", ["object"] if "properties" in schema else _TYPES)
    names = [declared] if isinstance(declared, str) else declared
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "enum" not in schema:
        return [{**schema, "type": name} for name in names]
    choices: list[Schema] = []
    for name in names:
        fitting = ("integer", "number") if name in ("integer", "number") else (name,)
        if values := [value for value in schema["enum"] if type_of(value) in fitting]:
            choices.append({**schema, "type": name, "enum": values})
    return choices
