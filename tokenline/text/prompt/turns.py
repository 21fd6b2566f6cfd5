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
    """The templates of many image-and-text models read only a list of parts."""
    return [{**m, "content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]


def merge_same_roles(messages: Sequence[Message]) -> list[Message]:
    """For templates that insist on the user and the assistant taking turns."""
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        merged += [_joined(run)] if role in ("user", "assistant") else run
    return merged


def drop_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """A reply is empty if it was cut off while the model was reasoning."""
    *earlier, last = messages
    kept = (m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m)
    return [*kept, last]


def user_speaks_first(messages: Sequence[Message]) -> list[Message]:
    """Apps often open a chat with the assistant's greeting, or send instructions alone."""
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
    """Folds instructions into the user's turn beside them, or makes them such a turn."""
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
    """Adds `text` to the instructions that open the chat."""
    count = count_leading_instructions(messages)
    last = _joined([*messages[max(count - 1, 0) : count], {"role": "system", "content": text}])
    return [*messages[: max(count - 1, 0)], last, *messages[count:]]


def _joined(messages: Sequence[Message]) -> Message:
    """One message, with the role of the first."""
    if len(messages) == 1:
        return messages[0]
    joined = {key: value for message in reversed(messages) for key, value in message.items()}
    joined["content"] = "\n\n".join(m["content"] for m in messages if m["content"])
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
