"""What a request's tools ask of the reply, and the JSON schema that enforces it."""

from collections.abc import Mapping
from typing import Any

from tokenline.errors import BadRequestError, shown
from tokenline.request import NamedTool, Request

Schema = Mapping[str, Any]

_HOLDS_DATA = {"const", "enum", "default", "examples"}
_HOLDS_SCHEMAS_BY_NAME = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
}
_ADDS_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties", "minProperties"}


def callable_tools(request: Request) -> dict[str, Schema]:
    """The parameters of each tool that the reply may call, by name."""
    functions = [tool["function"] for tool in request.tools]
    tools = {function["name"]: function.get("parameters") or {} for function in functions}
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        return {choice.name: tools[choice.name]}
    return {} if choice == "none" else tools


def must_call(request: Request) -> bool:
    return request.tool_choice not in ("auto", "none")


def only_one_call(request: Request) -> bool:
    return isinstance(request.tool_choice, NamedTool) or not request.parallel_tool_calls


def reply_schema(request: Request, tools: Mapping[str, Schema]) -> Schema | None:
    """Calls, if they are forced; else `response_format`, or calls in its place."""
    if not tools or not (must_call(request) or request.json_schema is not None):
        return request.json_schema
    definitions, calls = {}, []
    for place, (name, parameters) in enumerate(tools.items()):
        key = f"tool{place}"
        definitions[key] = _nested(_arguments_schema(name, parameters), key)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"enum": [name]}, "arguments": {"$ref": f"#/$defs/{key}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema: dict[str, Any] = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if not only_one_call(request):
        schema = {"type": "array", "items": schema, "minItems": 1}
    if request.json_schema is not None and not must_call(request):
        definitions["answer"] = _nested(request.json_schema, "answer")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return {**schema, "$defs": definitions}


def _arguments_schema(name: str, parameters: Schema) -> Schema:
    """An object; and where the tool lists its parameters, with no others invented."""
    if parameters.get("type", "object") != "object":
        message = f"the parameters of tool {shown(name)} must have the type 'object'"
        raise BadRequestError(message, param="tools")
    schema = {"type": "object", **(parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(listed, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not _ADDS_PROPERTIES & schema.keys()
    ):
        schema.setdefault("additionalProperties", False)
    return schema


def _nested(schema: Schema, key: str) -> Any:
    """`schema` as it must read under `$defs/key`, where `#` no longer means its own root."""
    own_id = schema.get("$id")

    def moved(node: Any, keyword: str = "") -> Any:
        if keyword in _HOLDS_DATA:
            return node
        if keyword == "$ref" and isinstance(node, str):
            document, _, pointer = node.partition("#")
            is_local = document in ("", own_id) and pointer[:1] in ("", "/")
            return f"#/$defs/{key}{pointer}" if is_local else node
        if isinstance(node, Mapping):
            are_names = keyword in _HOLDS_SCHEMAS_BY_NAME
            return {name: moved(item, "" if are_names else name) for name, item in node.items()}
        return [moved(item) for item in node] if isinstance(node, list) else node

    return moved({name: item for name, item in schema.items() if name not in ("$id", "$schema")})
