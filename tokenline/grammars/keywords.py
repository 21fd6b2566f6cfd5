"""JSON Schema's keywords: their values, the types they apply to, and which a grammar enforces.

A key that is in neither `ENFORCED` nor `NOT_ENFORCED` is an annotation, and restricts nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)


class ValueKind(NamedTuple):
    """What a keyword's value must be."""

    description: str
    fits: Callable[[Any], bool]
    is_data: bool = True  # as opposed to schemas


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


SCHEMA = ValueKind("a schema", lambda value: True, is_data=False)
SCHEMAS = ValueKind("a list of schemas", lambda value: isinstance(value, list), is_data=False)
SCHEMAS_BY_NAME = ValueKind("an object", lambda value: isinstance(value, Mapping), is_data=False)
COUNT = ValueKind("a whole number, 0 or more", lambda value: type(value) is int and value >= 0)
_NUMBER = ValueKind("a finite number", lambda value: type(value) in (int, float))
_NUMBER_OR_FLAG = ValueKind("a finite number", lambda value: isinstance(value, int | float))
_STRING = ValueKind("a string", lambda value: isinstance(value, str))
_NAMES = ValueKind(
    "a list of strings",
    lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
)
_TYPE = ValueKind(
    f"one of {', '.join(TYPES)}, or a list of them",
    lambda value: all(name in TYPES for name in _listed(value)),
)

# By the type of value that they restrict; None stands for every type.
_ENFORCED_BY_TYPE: dict[str | None, dict[str, ValueKind]] = {
    None: {
        "type": _TYPE,
        "const": ValueKind("a JSON value", lambda value: True),
        "enum": ValueKind("a list of JSON values", lambda value: isinstance(value, list)),
        "$ref": _STRING,
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), SCHEMAS),
    },
    "number": {
        **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _NUMBER_OR_FLAG),
    },
    "string": {"pattern": _STRING, "format": _STRING, "minLength": COUNT, "maxLength": COUNT},
    "array": {
        "prefixItems": SCHEMAS,
        **dict.fromkeys(("items", "additionalItems"), SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), COUNT),
    },
    "object": {
        "required": _NAMES,
        "additionalProperties": SCHEMA,
        **dict.fromkeys(("properties", "patternProperties"), SCHEMAS_BY_NAME),
        **dict.fromkeys(("minProperties", "maxProperties"), COUNT),
    },
}
_NOT_ENFORCED_BY_TYPE: dict[str | None, tuple[str, ...]] = {
    None: ("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": (
        *("propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
ENFORCED = {
    keyword: kind for kinds in _ENFORCED_BY_TYPE.values() for keyword, kind in kinds.items()
}
NOT_ENFORCED = {keyword for group in _NOT_ENFORCED_BY_TYPE.values() for keyword in group}
_TYPE_OF = {
    keyword: name
    for name, group in (*_ENFORCED_BY_TYPE.items(), *_NOT_ENFORCED_BY_TYPE.items())
    for keyword in group
}

# Enforced for most values, but not for a lookahead, say, or a bound near the end of 64 bits.
PARTLY_ENFORCED = {
    *_ENFORCED_BY_TYPE["number"],
    *_ENFORCED_BY_TYPE["string"],
    *("patternProperties", "minProperties", "maxProperties"),
}
# In each pair, the second applies to whatever the first does not cover. If the first is left out,
# the second must go too, or it would forbid more than it did.
DEPENDANTS = (
    ("properties", "additionalProperties"),
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
    ("items", "additionalItems"),
)

# Keywords that do nothing without another.
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
# The values with which a keyword restricts nothing.
_ALLOWS_ALL: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "not": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}
_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def has_effect(keyword: str, node: Mapping[str, Any]) -> bool:
    """Return whether this key of a schema restricts any value."""
    if keyword not in _TYPE_OF or node[keyword] in _ALLOWS_ALL.get(keyword, ()):
        return False
    if (applies_to := _TYPE_OF[keyword]) and "type" in node:
        types = ["number" if name == "integer" else name for name in _listed(node["type"])]
        if applies_to not in types:
            return False
    if keyword == "format":
        return node[keyword] in FORMATS
    if keyword == "if":
        return "then" in node or "else" in node
    if keyword == "additionalItems":
        return isinstance(node.get("items"), list)
    return _NEEDS.get(keyword, keyword) in node


def children(node: Mapping[str, Any]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield whatever may be a schema just below this one, each with the keys that lead to it."""
    for key, value in node.items():
        if key in _HOLD_DATA:
            continue
        if isinstance(value, list):
            yield from (((key, index), item) for index, item in enumerate(value))
        elif isinstance(value, Mapping) and key in _HOLD_BY_NAME:
            yield from (((key, name), item) for name, item in value.items())
        else:
            yield (key,), value


def subschemas(node: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas just below a flattened one, other than `true` and `false`."""
    return [child for _, child in children(node) if isinstance(child, dict)]
