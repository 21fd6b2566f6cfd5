"""Rewrites a JSON schema with only the keywords that a grammar can enforce.

The result allows every value that the original does. Each `$ref` in it points into one table of
`$defs`, so any part of it can be compiled alone.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tokenline.errors import BadRequestError, shown
from tokenline.grammars import keywords

SchemaPath = tuple[str | int, ...]  # the keys that lead to a part of the original
Node = dict[str, Any]

_ROOT_URI = "https://schema.invalid/"  # a base for relative ids; nothing is ever fetched


@dataclass
class FlatSchema:
    """A rewritten schema, and where its parts stood in the original."""

    root: Node = field(default_factory=dict)
    definitions: dict[str, Node | bool] = field(default_factory=dict)
    nodes: dict[SchemaPath, Node] = field(default_factory=dict)
    left_out: list[SchemaPath] = field(default_factory=list)
    # Each `oneOf`, which became an `anyOf`: that is the same only if no value fits two options.
    unions: dict[SchemaPath, list[Node | bool]] = field(default_factory=dict)

    def resolve(self, node: Node) -> Node | bool:
        """Return the schema that the node's `$ref` points at."""
        return self.definitions[node["$ref"].rpartition("/")[2]]

    def standalone(self, node: Node) -> Node:
        """Return the node as a schema of its own, with the definitions that it needs."""
        needed: dict[str, Node | bool] = {}
        pending: list[Node | bool] = [node]
        while pending:
            if isinstance(part := pending.pop(), bool):
                continue
            pending += keywords.subschemas(part)
            if (name := part.get("$ref", "").rpartition("/")[2]) and name not in needed:
                needed[name] = self.definitions[name]
                pending.append(needed[name])
        return {**node, "$defs": needed} if needed else node


def flatten(schema: Mapping[str, Any], param: str, omit: Collection[SchemaPath] = ()) -> FlatSchema:
    """Rewrite `schema`, and leave out the keywords at the paths in `omit` too.

    A malformed schema raises `BadRequestError`, which names the request's field `param`.
    """
    return _Flattener(schema, param, omit).run()


def path_name(param: str, path: SchemaPath) -> str:
    """Spell a path for a message, such as `response_format.properties.tags.uniqueItems`."""
    keys = [str(key)[:48].encode(errors="replace").decode() for key in path]
    if len(keys) > 10:
        keys = [*keys[:3], "*", *keys[-6:]]
    return ".".join([param, *keys])


class _Flattener:
    def __init__(self, schema: Mapping[str, Any], param: str, omit: Collection[SchemaPath]) -> None:
        self._schema = schema
        self._param = param
        self._omit = omit
        self._flat = FlatSchema()
        self._names: dict[SchemaPath, str] = {}  # of the parts that a `$ref` points at
        self._pending: list[tuple[SchemaPath, Any]] = []
        self._uris: dict[SchemaPath, str] = {(): _ROOT_URI}  # of the parts that have an `$id`
        self._targets: dict[str, SchemaPath] = {_ROOT_URI: ()}  # by `$id` and by `$anchor`

    def run(self) -> FlatSchema:
        self._index(self._schema, (), _ROOT_URI)
        root = self._rewrite(self._schema, ())
        self._flat.root = root if isinstance(root, dict) else {"allOf": [root]}
        while self._pending:  # a loop, since references may chain without limit
            path, target = self._pending.pop()
            self._flat.definitions[self._names[path]] = self._rewrite(target, path)
        self._flat.left_out = list(dict.fromkeys(self._flat.left_out))
        return self._flat

    def _index(self, node: Any, path: SchemaPath, base: str) -> None:
        """Record every `$id` and anchor, so that references can be resolved."""
        if not isinstance(node, Mapping):
            return
        if isinstance(own_id := node.get("$id", node.get("id")), str):
            base, anchor = _split(base, own_id)
            self._uris[path] = base
            self._targets.setdefault(f"{base}#{anchor}" if anchor else base, path)
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(node.get(key), str):
                self._targets.setdefault(f"{base}#{node[key]}", path)
        for keys, child in keywords.children(node):
            self._index(child, (*path, *keys), base)

    def _rewrite(self, node: Any, path: SchemaPath) -> Node | bool:
        if isinstance(node, bool):
            return node
        if not isinstance(node, Mapping):
            raise self._malformed(path, "must be a schema: an object, true or false")
        if node.get("not") is True or node.get("not") == {}:
            return False
        kept = dict(self._kept(node, path))
        for keyword, dependant in keywords.DEPENDANTS:
            if (*path, keyword) in self._omit and dependant in kept:
                kept[dependant] = True
        result = self._flat.nodes[path] = {}
        for keyword, value in kept.items():  # in order, which is the order of a reply's properties
            here = (*path, keyword)
            if keyword == "$ref":
                result |= self._reference(value, path)
            elif keyword == "oneOf":
                self._flat.unions[here] = self._value(keyword, value, here)
            else:
                result[keyword] = self._value(keyword, value, here)
        if (options := self._flat.unions.get((*path, "oneOf"))) is not None:
            if "anyOf" in result:
                result.setdefault("allOf", []).append({"anyOf": options})
            else:
                result["anyOf"] = options
        return result

    def _kept(self, node: Mapping[str, Any], path: SchemaPath) -> Iterator[tuple[str, Any]]:
        for keyword, value in node.items():
            if not keywords.has_effect(keyword, node):
                continue
            if keyword in keywords.NOT_ENFORCED or (*path, keyword) in self._omit:
                self._flat.left_out.append((*path, keyword))
            else:
                yield keyword, value

    def _value(self, keyword: str, value: Any, path: SchemaPath) -> Any:
        """Check a keyword's value, and rewrite any schemas in it."""
        kind = keywords.ENFORCED[keyword]
        if keyword == "items" and isinstance(value, list):  # `prefixItems`, in older drafts
            kind = keywords.SCHEMAS
        if kind is keywords.COUNT and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not kind.fits(value) or (kind.is_data and not _is_finite(value)):
            raise self._malformed(path, f"must be {kind.description}")
        if kind is keywords.SCHEMA:
            return self._rewrite(value, path)
        if kind is keywords.SCHEMAS:
            return [self._rewrite(item, (*path, index)) for index, item in enumerate(value)]
        if kind is keywords.SCHEMAS_BY_NAME:
            return {name: self._rewrite(item, (*path, name)) for name, item in value.items()}
        return value

    def _reference(self, reference: Any, path: SchemaPath) -> Node:
        """Point a `$ref` into the table of definitions, and queue its target to be rewritten."""
        here = (*path, "$ref")
        if not isinstance(reference, str):
            raise self._malformed(here, "must be a string")
        scopes = (path[:length] for length in range(len(path), -1, -1))
        base = next(self._uris[scope] for scope in scopes if scope in self._uris)
        document, fragment = _split(base, reference)
        if document not in self._targets:  # another document
            self._flat.left_out.append(here)
            return {}
        try:
            if fragment[:1] in ("", "/"):
                start, pointer = self._targets[document], unquote(fragment).split("/")[1:]
            else:
                start, pointer = self._targets[f"{document}#{fragment}"], []
            keys = [key.replace("~1", "/").replace("~0", "~") for key in pointer]
            target_path, target = _follow(self._schema, [*start, *keys])
        except (LookupError, TypeError, ValueError):
            problem = f"points at {shown(reference)}, which is not in the schema"
            raise self._malformed(here, problem) from None
        if target_path not in self._names:
            self._names[target_path] = f"d{len(self._names)}"
            self._pending.append((target_path, target))
        return {"$ref": f"#/$defs/{self._names[target_path]}"}

    def _malformed(self, path: SchemaPath, problem: str) -> BadRequestError:
        message = f"The JSON schema is not valid: {path_name(self._param, path)} {problem}."
        return BadRequestError(message, param=self._param)


def _split(base: str, reference: str) -> tuple[str, str]:
    """Return the document and the fragment that a reference names."""
    if reference.startswith("#"):  # `urljoin` would lose a base such as `urn:a`
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""


def _follow(node: Any, keys: list[str | int]) -> tuple[SchemaPath, Any]:
    path = []
    for key in keys:
        path.append(int(key) if isinstance(node, list) else key)
        node = node[path[-1]]
    return tuple(path), node


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
