"""The tools that a request lets the model call, and the schemas that its reply is held to."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenline.errors import BadRequestError, shown
from tokenline.request import NamedTool, Request
from tokenline.text.constraint import (
    Constraint,
    RequestSchema,
    Schema,
    plain_json_lark,
    plain_pattern_lark,
)

# By each tool's name: the field that its schema came in, and its function.
Callables = Mapping[str, tuple[str, Mapping[str, Any]]]

_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "minProperties"}


def callable_tools(request: Request) -> Callables:
    choice, allowed = request.tool_choice, request.allowed_tools
    if choice == "none" or isinstance(choice, NamedTool):
        allowed = [choice.name] if isinstance(choice, NamedTool) else []
    names = None if allowed is None else set(allowed)
    functions = enumerate(tool["function"] for tool in request.tools)
    return {
        f["name"]: (request.tool_params.get(f["name"], f"tools[{place}].function.parameters"), f)
        for place, f in functions
        if names is None or f["name"] in names
    }


def answer_constraint(request: Request) -> Constraint | None:
    """For a reply that is nothing but an answer that fits the request's schema or pattern."""
    if request.pattern:
        return Constraint([], plain_pattern_lark, is_plain_json=False, pattern=request.pattern)
    if request.json_schema is None:
        return None
    schema = RequestSchema(request.schema_param, request.json_schema, request.strict_schema)
    return Constraint([schema], plain_json_lark, is_plain_json=True)


def arguments_schema(param: str, function: Mapping[str, Any], *, checks_all: bool) -> RequestSchema:
    """An object; and where the tool lists its parameters, with no others invented."""
    is_strict = bool(function.get("strict"))
    if not (is_strict or checks_all):
        return RequestSchema(param, {"type": "object"}, strict=False)
    parameters: Schema = function.get("parameters") or {"properties": {}}
    if parameters.get("type", "object") != "object":
        message = f"the parameters of tool {shown(function['name'])} must have the type 'object'"
        raise BadRequestError(message, param="tools")
    schema = {"type": "object", **parameters}
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not _ADDS_PROPERTIES & schema.keys()
    ):
        schema.setdefault("additionalProperties", False)
    return RequestSchema(param, schema, is_strict)


def calls_as_json_constraint(
    names: Sequence[str], schemas: Sequence[RequestSchema], *, several: bool
) -> Constraint:
    """One schema for the whole reply. `schemas` are the tools', and then maybe the answer's."""
    # With an id of its own, a schema's `$ref` still points into that schema.
    parts = [{"$id": f"urn:part:{i}", **given.schema} for i, given in enumerate(schemas)]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"enum": [name]}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, arguments in zip(names, parts, strict=False)
    ]
    one = {"anyOf": calls}
    some = {"type": "array", "items": one, "minItems": 1} if several else one
    is_strict = all(given.strict for given in schemas)
    whole = RequestSchema("tools", {"anyOf": [some, *parts[len(names) :]]}, is_strict)
    return Constraint([whole], plain_json_lark, is_plain_json=True)
