"""Tools, past calls and their results, rewritten for chat templates that cannot take them."""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby

from tokenline.request import Message, NamedTool, Request

_CALL = '{"name": <function name>, "arguments": <JSON object>}'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_tools(request: Request) -> str:
    """Asks for Hermes' format, which more models have seen than any other."""
    functions = "\n".join(_json(tool["function"]) for tool in request.tools)
    if request.tool_choice == "none":
        advice = "Do not call any of them now."
    else:
        advice = f"To call one, write:\n<tool_call>\n{_CALL}\n</tool_call>"
    if request.tool_choice == "required":
        advice += "\nCall a function now."
    elif isinstance(request.tool_choice, NamedTool):
        advice += f"\nCall {request.tool_choice.name} now."
    return f"You can call these functions:\n<tools>\n{functions}\n</tools>\n{advice}"


def with_instructions(messages: Sequence[Message], text: str, *, role: str) -> list[Message]:
    """Adds `text` to the first message if that has `role`, or else as a message before it."""
    first, *rest = messages
    if first["role"] != role:
        return [{"role": role, "content": text}, *messages]
    parts = [first["content"], text] if role == "system" else [text, first["content"]]
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def history_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results in a row become one user message, as many templates insist on turns."""
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{m['content']}\n</tool_response>" for m in group]
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += map(_calls_as_text, group)
    return rewritten


def _calls_as_text(message: Message) -> Message:
    parts = [message["content"]] if message.get("content") else []
    for call in message.get("tool_calls") or ():
        written = {key: call["function"][key] for key in ("name", "arguments")}
        parts.append(f"<tool_call>\n{_json(written)}\n</tool_call>")
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**kept, "content": "\n".join(parts)}


def history_for_glm(messages: Sequence[Message]) -> list[Message]:
    """GLM-4 has a message for each call, named in `metadata`, and the role `observation`."""
    rewritten: list[Message] = []
    for message in messages:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        if message["role"] == "tool":
            rewritten.append({"role": "observation", "content": message["content"]})
        elif message.get("content") or not functions:
            rewritten.append(message)
        rewritten += (
            {"role": "assistant", "metadata": f["name"], "content": _json(f["arguments"])}
            for f in functions
        )
    return rewritten


def history_with_content(messages: Sequence[Message]) -> list[Message]:
    """Most templates cannot join a call's missing content to a string."""
    return [{**message, "content": message.get("content") or ""} for message in messages]


def history_with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates refuse a call id that is not nine letters and digits."""

    def short(call_id: str) -> str:
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    rewritten: list[Message] = []
    for message in map(dict, history_with_content(messages)):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": short(call.get("id") or "")} for call in calls]
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id") or "")
        rewritten.append(message)
    return rewritten
