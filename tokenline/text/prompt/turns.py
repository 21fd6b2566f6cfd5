"""Rewrites of a chat's turns and instructions, for templates that cannot take them as they are.

Each changes a message only by what stands next to it, so a chat's earlier turns render as they did
before, and stay in the prefix cache.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, takewhile

from tokenline.request import Message

Rewrite = Callable[[Sequence[Message]], list[Message]]

INSTRUCTION_ROLES = ("system", "developer")


def count_leading_instructions(messages: Sequence[Message]) -> int:
    return sum(1 for _ in takewhile(lambda m: m["role"] in INSTRUCTION_ROLES, messages))


def content_as_parts(messages: Sequence[Message]) -> list[Message]:
    """Make each content a list of parts, which is all that many multimodal templates read."""
    return [{**m, "content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]


def merge_same_roles(messages: Sequence[Message]) -> list[Message]:
    """Join neighbours with one role, for templates that insist that the roles take turns."""
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        merged += [_joined(run)] if role in ("user", "assistant") else run
    return merged


def drop_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """Drop past replies with no content, such as one that was cut off while it reasoned."""
    *earlier, last = messages
    kept = (m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m)
    return [*kept, last]


def user_speaks_first(messages: Sequence[Message]) -> list[Message]:
    """Add an empty user turn to a chat that opens with a greeting, or has only instructions."""
    count = count_leading_instructions(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return list(messages)
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def developer_as_system(messages: Sequence[Message]) -> list[Message]:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def merge_leading_instructions(messages: Sequence[Message]) -> list[Message]:
    count = count_leading_instructions(messages)
    return [_joined(messages[:count]), *messages[count:]] if count else list(messages)


def later_instructions_as_user(messages: Sequence[Message]) -> list[Message]:
    count = count_leading_instructions(messages)
    return [*messages[:count], *instructions_as_user(messages[count:])]


def instructions_as_user(messages: Sequence[Message]) -> list[Message]:
    """Fold instructions into the user's turn beside them, or make them such a turn."""
    rewritten: list[Message] = []
    for is_from_user, group in groupby(
        messages, key=lambda m: m["role"] not in ("assistant", "tool")
    ):
        run = list(group)
        if is_from_user and any(message["role"] != "user" for message in run):
            run = [{**_joined(run), "role": "user"}]
        rewritten += run
    return rewritten


def with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    """Add `text` to the instructions that open the chat."""
    count = count_leading_instructions(messages)
    last = _joined([*messages[max(count - 1, 0) : count], {"role": "system", "content": text}])
    return [*messages[: max(count - 1, 0)], last, *messages[count:]]


def _joined(messages: Sequence[Message]) -> Message:
    """Join messages into one, with the role of the first."""
    if len(messages) == 1:
        return messages[0]
    joined = {key: value for message in reversed(messages) for key, value in message.items()}
    joined["content"] = "\n\n".join(m["content"] for m in messages if m["content"])
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
