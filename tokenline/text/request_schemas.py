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
    """Return the tools that `tool_choice` and `allowed_tools` leave for the model to call."""
    choice, allowed = request.tool_choice, request.allowed_tools
    if choice == "none" or isinstance(choice, NamedTool):
        allowed = [choice.name] if isinstance(choice, NamedTool) else []
    names = None if allowed is None else set(allowed)
    callables = {}
    for index, tool in enumerate(request.tools):
        name = tool["function"]["name"]
        if names is None or name in names:
            param = request.tool_params.get(name, f"tools[{index}].function.parameters")
            callables[name] = (param, tool["function"])
    return callables


def answer_constraint(request: Request) -> Constraint | None:
    """Constrain a whole reply to the request's schema or pattern, if it has one."""
    if request.pattern:
        return Constraint([], plain_pattern_lark, is_plain_json=False, pattern=request.pattern)
    if request.json_schema is None:
        return None
    schema = RequestSchema(request.schema_param, request.json_schema, request.strict_schema)
    return Constraint([schema], plain_json_lark, is_plain_json=True)


def arguments_schema(param: str, function: Mapping[str, Any], *, checks_all: bool) -> RequestSchema:
    """Return the schema that a tool's arguments are held to.

    That is any object, unless the tool is strict or `checks_all` is set. Then it is the tool's own
    schema, and the model may not invent parameters beside those that it lists.
    """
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
    """Join `schemas`, the tools' and then maybe the answer's, into one for the whole reply."""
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
    one_call = {"anyOf": calls}
    all_calls = {"type": "array", "items": one_call, "minItems": 1} if several else one_call
    is_strict = all(given.strict for given in schemas)
    whole = RequestSchema("tools", {"anyOf": [all_calls, *parts[len(names) :]]}, is_strict)
    return Constraint([whole], plain_json_lark, is_plain_json=True)
