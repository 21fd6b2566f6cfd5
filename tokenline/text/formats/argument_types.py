"""Coerces a call's arguments to the types that the tool's schema asks for.

Some formats write every value as bare text, and models put quotes around numbers or leave them off
a postcode. A value changes only if the schema rejects it as written and accepts it as another type.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenline.text.constraint import Schema
from tokenline.text.formats.schemas import resolve, type_of
from tokenline.text.formats.values import NUMBER, quoted, to_json

# By type: a pattern for the bare text that is read as that type, even where a string is allowed.
OTHER_THAN_STRING = {
    "number": NUMBER,
    "integer": NUMBER,
    "boolean": "true|false|True|False",
    "null": "null|None",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
_ALL_TYPES = frozenset({"string", *OTHER_THAN_STRING})
_MAX_BRANCHES = 256  # for one value, since this runs on the event loop


class _Number(str):
    """A number that keeps its spelling."""


class ArgumentType:
    """The JSON types that a tool's schema allows for one value, across `$ref` and `anyOf`.

    `nodes` are the schemas that apply to the value. By default it is the whole arguments object.
    """

    def __init__(self, root: Schema, nodes: Iterable[Any] | None = None) -> None:
        self._root = root
        self._branches: list[Schema] = []
        self._members: dict[str, ArgumentType] = {}
        pending = [root] if nodes is None else list(nodes)
        seen: set[int] = set()
        known: dict[int, frozenset[str]] = {}
        typed = (_types_of(root, node, known) for node in pending)
        self._types = {name for names in typed if names != _ALL_TYPES for name in names}
        while pending and len(seen) < _MAX_BRANCHES:
            if isinstance(node := pending.pop(), Mapping) and id(node) not in seen:
                seen.add(id(node))
                self._branches.append(node)
                pending.append(resolve(root, node.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _as_list(node.get(keyword))

    def member(self, key: str) -> "ArgumentType":
        """Return the type of one property of this object."""
        if key not in self._members:
            nodes = (_member_of(branch, key) for branch in self._branches)
            self._members[key] = ArgumentType(self._root, nodes)
        return self._members[key]

    def takes(self, name: str) -> bool:
        """Return whether a JSON type is allowed. All are, if the schema names none."""
        return not self._types or name in self._types

    def from_text(self, text: str) -> str:
        """Return the JSON for a value that was written as bare text."""
        if self.takes("string"):
            others = self._types - {"string"} if self._types else OTHER_THAN_STRING
            if not any(re.fullmatch(OTHER_THAN_STRING[name], text) for name in others):
                return quoted(text)
        value = to_json(text)
        if value is None or (self.takes("string") and not self.takes(_type_of_json(value))):
            return quoted(text)
        return self.from_json(value)

    def from_json(self, text: str) -> str:
        """Return `text` unchanged, unless some value in it needs another type."""
        if not self._branches:
            return text
        try:
            value = json.loads(text, parse_int=_Number, parse_float=_Number)
            typed = self._dump(value)
            untyped = ArgumentType({}, ())._dump(value)  # the same spacing, with nothing coerced
            return text if typed == untyped else typed
        except RecursionError:
            return text

    def _dump(self, value: Any) -> str:
        """Write a parsed value as JSON, and coerce it and its members on the way."""
        if isinstance(value, dict):
            members = (
                f"{quoted(key)}: {self.member(key)._dump(item)}" for key, item in value.items()
            )
            text = f"{{{', '.join(members)}}}"
        elif isinstance(value, list):
            items = (self._item(index)._dump(item) for index, item in enumerate(value))
            text = f"[{', '.join(items)}]"
        else:
            text = value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
        name = _type_of_json(text)
        if self.takes(name) or name == "null" or (name == "number" and self.takes("integer")):
            return text
        if name != "string":
            return quoted(text) if self.takes("string") else text
        inner = to_json(value)
        return self.from_json(inner) if inner and self.takes(_type_of_json(inner)) else text

    def _item(self, index: int) -> "ArgumentType":
        fixed = [items[index] for items in self._tuples if index < len(items)]
        return ArgumentType(self._root, fixed) if fixed else self._any_item

    @functools.cached_property
    def _tuples(self) -> list[list[Any]]:
        """The lists of schemas that type an array's items by position."""
        lists = (_as_list(node.get("prefixItems") or node.get("items")) for node in self._branches)
        return list(filter(None, lists))

    @functools.cached_property
    def _any_item(self) -> "ArgumentType":
        return ArgumentType(self._root, (branch.get("items") for branch in self._branches))


def _type_of_json(text: str) -> str:
    by_start = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean"}
    if text == "null":
        return "null"
    return by_start.get(text[0]) or ("integer" if text.lstrip("-").isdecimal() else "number")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _member_of(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and key in properties:
        return properties[key]
    return None if "patternProperties" in schema else schema.get("additionalProperties")


def _types_of(root: Schema, node: Any, known: dict[int, frozenset[str]]) -> frozenset[str]:
    """Return the types that `node` may allow. `known` caches those of the schemas met so far."""
    if not isinstance(node, Mapping):
        return frozenset() if node is False else _ALL_TYPES
    if id(node) in known or len(known) >= _MAX_BRANCHES:
        return known.get(id(node), _ALL_TYPES)
    known[id(node)] = _ALL_TYPES  # in case it refers to itself
    declared = node.get("type")
    values = [node["const"]] if "const" in node else _as_list(node.get("enum"))
    types = _type_set(_as_list(declared) or [declared]) & _type_set(
        map(type_of, values[:_MAX_BRANCHES])
    )
    for part in (resolve(root, node.get("$ref")), *_as_list(node.get("allOf"))[:_MAX_BRANCHES]):
        types &= _types_of(root, part, known)
    for keyword in ("anyOf", "oneOf"):
        in_any = set[str]()
        for option in _as_list(node.get(keyword))[:_MAX_BRANCHES]:
            if len(known) < _MAX_BRANCHES // 2:  # a long list is judged by its first options
                in_any |= _types_of(root, option, known)
        types &= in_any or _ALL_TYPES
    known[id(node)] = types | {"null"} if node.get("nullable") is True else types
    return known[id(node)]


def _type_set(names: Iterable[Any]) -> frozenset[str]:
    """Return the JSON types among `names`, or all types if there are none."""
    types = _ALL_TYPES & {name.lower() for name in names if isinstance(name, str)}
    return (types | {"integer"} if "number" in types else types) or _ALL_TYPES
