"""Tools, past calls and their results in plain words, for templates that leave them out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenline.request import Message, NamedTool, Request, Tool
from tokenline.text.constraint import Schema
from tokenline.text.formats.base import PromptedFormat

_WORD = re.compile(r"\w+")


def describe_tools(request: Request, call_format: PromptedFormat) -> str:
    """Write instructions that list the tools and say how to call them."""
    functions = (
        _json({key: value for key, value in tool["function"].items() if key != "strict"})
        for tool in request.tools
    )
    listed = "\n".join(functions)
    if request.tool_choice == "none":
        advice = "Do not call any of them now."
    else:
        advice = f"To call one, write:\n{call_format.pattern}"
    if request.tool_choice == "required":
        advice += "\nCall a function now."
    elif isinstance(request.tool_choice, NamedTool):
        advice += f"\nCall {request.tool_choice.name} now."
    return f"You can call these functions:\n<tools>\n{listed}\n</tools>\n{advice}"


def calls_as_text(call_format: PromptedFormat, messages: Sequence[Message]) -> list[Message]:
    def rewrite(message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = call_format.write([{k: f[k] for k in ("name", "arguments")} for f in functions])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**kept, "content": "\n".join(filter(None, [message["content"], calls]))}

    return [rewrite(message) if "tool_calls" in message else message for message in messages]


def history_as_text(
    call_format: PromptedFormat, messages: Sequence[Message], answer_schema: Schema | None = None
) -> list[Message]:
    """Write past calls and their results as plain messages.

    Results in a row become one user message, as many templates insist on turns.

    The wording was chosen by measurement. A small model repeats its call if the results are in
    tags, or if the words after them speak of calls.
    """
    advice = f"If that is all you need, tell me the answer {_manner(answer_schema)}"
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"Here is the result:\n{message['content']}" for message in group]
            rewritten.append({"role": "user", "content": "\n\n".join([*results, advice])})
        else:
            rewritten += group
    return calls_as_text(call_format, rewritten)


def with_missing_schemas(tools: Sequence[Tool], rendered: str) -> list[Tool]:
    """Put a tool's schema in its description, if `rendered` lacks some of its words.

    Templates that restate a schema in a syntax of their own lose what stands behind `$ref`.
    """
    shown = set(_WORD.findall(rendered))

    def completed(function: Mapping[str, Any]) -> Mapping[str, Any]:
        if shown.issuperset(_WORD.findall(" ".join(_schema_words(function["parameters"])))):
            return function
        schema = f"Parameters as JSON Schema: {_json(function['parameters'])}"
        return {**function, "description": f"{function['description']} {schema}".lstrip()}

    return [{**tool, "function": completed(tool["function"])} for tool in tools]


def _manner(answer_schema: Schema | None) -> str:
    """Say how to answer.

    Where only JSON or a call may follow, a model that meant to write words would take the call.
    """
    if answer_schema is None:
        return "in your own words."
    properties = answer_schema.get("properties")
    first_key = next(iter(properties), "") if isinstance(properties, Mapping) else ""
    if _WORD.fullmatch(first_key):  # any other might spell a special token
        return f'as JSON that starts with {{"{first_key}":'
    return "as JSON that starts with " + ("[" if answer_schema.get("type") == "array" else "{")


def _schema_words(schema: Any) -> Iterator[str]:
    """Yield the names, descriptions and listed values in a schema."""
    if isinstance(schema, Mapping):
        properties, values = schema.get("properties"), schema.get("enum")
        if isinstance(properties, Mapping):
            yield from properties
        listed = values if isinstance(values, list) else []
        said = (schema.get("description"), schema.get("const"), *listed)
        yield from (str(value) for value in said if type(value) in (str, int))
        schema = list(schema.values())
    if isinstance(schema, list):
        for item in schema:
            yield from _schema_words(item)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
