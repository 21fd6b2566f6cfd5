"""What Responses and Messages share in making a chat of their items and blocks.

Both give the messages that a chat completion would, so all three share cached prefixes.
"""

from collections.abc import Sequence
from typing import Any

from tokenline.request import Message
from tokenline.settings import Settings


def past_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(text: str, reasoning: str, calls: Sequence[Message]) -> dict[str, Any]:
    optional = {"tool_calls": calls, "reasoning_content": reasoning}
    message = {"role": "assistant", "content": (text or None) if calls else text}
    return message | {name: value for name, value in optional.items() if value}


def check_length(messages: Sequence[Message], settings: Settings, param: str) -> None:
    """Refuse a chat with too many messages or past calls.

    The guards count only what they see in the shape of a chat completion.
    """
    num_calls = sum(len(message.get("tool_calls", ())) for message in messages)
    settings.check("max_messages", num_calls, "the number of past calls", param)
    settings.check("max_messages", len(messages), "the number of turns and results", param)
