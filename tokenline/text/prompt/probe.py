"""Finds what a chat template leaves out, by rendering a chat whose texts are numbered markers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenline.request import Message, Tool

_MARKER = re.compile(r"zq(\d+)qz", re.IGNORECASE)  # no template's filter changes it but for case


@dataclass(frozen=True)
class MarkedField:
    """The field of the request that a marker stands for."""

    param: str
    message_index: int = -1
    is_optional: bool = False  # many templates leave it out by design


@dataclass
class ProbeChat:
    """A chat of the same shape as another, with a marker for each text that is not blank."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    fields: list[MarkedField] = field(default_factory=list)  # by the marker's number

    @classmethod
    def like(cls, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> "ProbeChat":
        chat = cls()
        chat.messages = [chat._marked(message, index) for index, message in enumerate(messages)]
        for index, tool in enumerate(tools):
            description = chat._marker(MarkedField(f"tools[{index}]"))
            chat.tools.append(
                {**tool, "function": {**tool["function"], "description": description}}
            )
        return chat

    def found_in(self, text: str) -> list[MarkedField]:
        """Return the fields whose markers are in `text`, in the order of their first appearance."""
        numbers = dict.fromkeys(map(int, _MARKER.findall(text)))
        return [self.fields[number] for number in numbers if number < len(self.fields)]

    def missing_from(self, text: str) -> list[MarkedField]:
        found = set(map(int, _MARKER.findall(text)))
        return [origin for number, origin in enumerate(self.fields) if number not in found]

    def _marked(self, message: Message, index: int) -> Message:
        marked: dict[str, Any] = dict(message)
        if "reasoning_content" in message:
            origin = MarkedField("messages.reasoning_content", index, is_optional=True)
            marked["reasoning_content"] = self._marker(origin)
        if "name" in message and message["role"] != "tool":
            marked["name"] = self._marker(MarkedField("messages.name", index, is_optional=True))
        if (message["content"] or "").strip():
            marked["content"] = self._marker(MarkedField(f"messages[{index}].content", index))
        if "tool_calls" in message:
            origin = MarkedField(f"messages[{index}].tool_calls", index)
            marked["tool_calls"] = [
                {
                    **call,
                    "function": {**call["function"], "arguments": {"key": self._marker(origin)}},
                }
                for call in message["tool_calls"]
            ]
        return marked

    def _marker(self, origin: MarkedField) -> str:
        self.fields.append(origin)
        return f"zq{len(self.fields) - 1}qz"
