"""Learns what a chat template can take, and rewrites chats into a form that it keeps.

Templates drop what they do not know without a word, and their source does not show it. So each is
tried once on sample chats. For each kind of chat that it refuses, cuts or reorders, the first
rewrite that helps is applied to all chats from then on.
"""

import functools
from collections.abc import Callable, Sequence

from tokenline.request import Message, Tool
from tokenline.text import formats
from tokenline.text.formats.base import CallFormat, PromptedFormat
from tokenline.text.prompt import tool_history, tool_text, turns
from tokenline.text.prompt.probe import ProbeChat
from tokenline.text.prompt.turns import Rewrite

Render = Callable[[Sequence[Message], Sequence[Tool]], str]

_KEY = {"type": "string", "description": "A key."}
_PARAMETERS = {"type": "object", "properties": {"key": _KEY}, "required": ["key"]}
_BEHIND_REF = {
    "type": "object",
    "properties": {"key": {"$ref": "#/$defs/Key"}},
    "$defs": {"Key": {"type": "string", "enum": ["sample_value"]}},
}


def _sample_tool(parameters: object = _PARAMETERS) -> Tool:
    function = {"name": "listed_tool", "description": "", "parameters": parameters}
    return {"type": "function", "function": function}


def _sample_chat(shape: str) -> list[Message]:
    """Build a sample chat from a list of words.

    A word is a role, `empty` for an empty reply, or `call`, `calls` or `text+call` for a reply with
    tool calls and their results.
    """
    messages: list[Message] = []
    for word in shape.split():
        if word in ("call", "calls", "text+call"):
            function = {"name": "sample_tool", "arguments": {}}
            ids = ["sample_id_1", "sample_id_2"][: 2 if word == "calls" else 1]
            calls = [{"id": i, "type": "function", "function": function} for i in ids]
            content = "text" if word == "text+call" else None
            reply = {"role": "assistant", "content": content, "reasoning_content": "text"}
            messages.append({**reply, "tool_calls": calls})
            messages += ({"role": "tool", "tool_call_id": i, "content": "text"} for i in ids)
        elif word == "empty":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append({"role": word, "content": "text"})
    return messages


class TemplateFit:
    """The rewrites that one template needs, and what it shows of the model's tools."""

    def __init__(self, render: Render, hinted: PromptedFormat | None) -> None:
        """`hinted` is the model's call format, should the template render no calls."""
        self._render = render
        self._rewrites: list[Rewrite] = []  # chosen from the last to be applied to the first
        self._tools: list[Tool] = []  # for the samples
        self.takes_results = True
        self.call_format: CallFormat | None = None
        self.text_format: PromptedFormat = formats.HERMES  # for calls that we write ourselves

        self._adopt_first_working(["user", "user assistant user"], [turns.content_as_parts])
        self._adopt_first_working(
            ["user user", "user assistant assistant user"], [turns.merge_same_roles]
        )
        self._adopt_first_working(["user empty user"], [turns.drop_empty_replies])
        self._adopt_first_working(["assistant user"], [turns.user_speaks_first])
        self._learn_tools()
        self._fit_calls(hinted)
        self._fit_instructions()

    def rewrite(self, messages: Sequence[Message]) -> Sequence[Message]:
        for rewrite in reversed(self._rewrites):
            messages = rewrite(messages)
        return messages

    def complete_tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Put each schema that the template would cut short into its tool's description."""
        if not self._cuts_schemas:
            return tools
        return tool_text.with_missing_schemas(tools, self._try_render(_sample_chat("user"), tools))

    def _learn_tools(self) -> None:
        chat = ProbeChat.like(_sample_chat("user"), [_sample_tool()])
        self.takes_tools = not chat.missing_from(self._try_render(chat.messages, chat.tools))
        carrier = {"role": "system", "content": "", "tools": chat.tools}
        self.takes_tools_in_message = not chat.missing_from(
            self._try_render([carrier, *chat.messages])
        )
        self._tools = [_sample_tool()] if self.takes_tools else []
        with_ref = self._try_render(chat.messages, [_sample_tool(_BEHIND_REF)])
        self._cuts_schemas = self.takes_tools and "sample_value" not in with_ref

    def _fit_calls(self, hinted: PromptedFormat | None) -> None:
        spellings: list[list[Rewrite]] = [
            [spelling, content]
            for spelling in (
                list,
                tool_history.short_ids,
                tool_history.named_results,
                tool_history.arguments_as_json,
                tool_history.ids_with_names,
            )
            for content in (tool_history.empty_content, tool_history.missing_content)
        ]
        if self._adopt_first_working(
            ["user call"], *spellings, [tool_history.for_glm4], try_unchanged=False
        ):
            self._fit_rendered_calls()
            return
        knows_tools = self.takes_tools or self.takes_tools_in_message
        self.text_format = hinted or formats.HERMES
        asks_for_it = self.text_format.openers[0] in self._try_render(
            _sample_chat("user"), self._tools
        )
        if hinted or asks_for_it or not knows_tools:
            self.call_format = self.text_format
        calls_as_text = functools.partial(tool_text.calls_as_text, self.text_format)
        if not (
            knows_tools
            and self._adopt_first_working(["user call"], [calls_as_text], try_unchanged=False)
        ):
            self.takes_results = False
            self._rewrites.append(functools.partial(tool_text.history_as_text, self.text_format))

    def _fit_rendered_calls(self) -> None:
        chat = ProbeChat.like(_sample_chat("user call"))
        self.call_format = formats.format_of(self._try_render(chat.messages, self._tools))
        if isinstance(self.call_format, PromptedFormat):
            self.text_format = self.call_format
        elif not (self.takes_tools or self.takes_tools_in_message):
            self.call_format = self.text_format
        for key in ("thinking", "reasoning"):
            missing = chat.missing_from(self._try_render(chat.messages, self._tools))
            if any(lost.is_optional for lost in missing):  # here that is the reasoning
                self._try_reasoning_as(key, chat)
        self._adopt_first_working(["user calls"], [tool_history.one_call_per_message])
        with_text = ["user text+call", "user text+call assistant user"]
        self._adopt_first_working(with_text, [tool_history.text_apart_from_calls])

    def _try_reasoning_as(self, key: str, chat: ProbeChat) -> None:
        self._rewrites.append(functools.partial(tool_history.reasoning_as, key))
        if chat.missing_from(self._try_render(chat.messages, self._tools)):
            self._rewrites.pop()

    def _fit_instructions(self) -> None:
        if not self._keeps(["system user", "system user assistant user"]):
            self._rewrites.append(turns.instructions_as_user)
            return
        self._adopt_first_working(["system system user"], [turns.merge_leading_instructions])
        later = ["user system", "user assistant system user", "system user system assistant user"]
        if not (self._keeps(later) and self._keeps_earlier_turns()):
            self._rewrites.append(turns.later_instructions_as_user)
        samples = ["developer user", "system developer user", "user assistant developer user"]
        if not (self._keeps(samples) and self._knows_role("developer")):
            self._rewrites.append(turns.developer_as_system)

    def _adopt_first_working(
        self, shapes: list[str], *options: list[Rewrite], try_unchanged: bool = True
    ) -> bool:
        """Add the first of `options` that makes the template keep chats of these shapes.

        With `try_unchanged`, nothing is added if it keeps them already. Return whether it now does.
        """
        before = self._rewrites
        for option in [[], *options] if try_unchanged else options:
            self._rewrites = before + option
            if self._keeps(shapes):
                return True
        self._rewrites = before
        return False

    def _keeps(self, shapes: list[str]) -> bool:
        """Return whether the template renders every text of such chats, in the right order."""
        for shape in shapes:
            chat = ProbeChat.like(_sample_chat(shape))
            text = self._try_render(chat.messages, self._tools)
            first_turn = turns.count_leading_instructions(chat.messages)
            order = [p.message_index for p in chat.found_in(text) if p.message_index >= first_turn]
            if "calls" not in shape and order != sorted(order):
                return False
            if not all(lost.is_optional for lost in chat.missing_from(text)):
                return False
            if "call" in shape and "sample_tool" not in text:
                return False
        return True

    def _keeps_earlier_turns(self) -> bool:
        """Return whether a later system message leaves the opening of the prompt as it was."""
        texts = map(
            self._try_render,
            map(_sample_chat, ["user assistant user", "user assistant system user"]),
        )
        without, with_system = (text.partition("text")[0] for text in texts)
        return without == with_system

    def _knows_role(self, role: str) -> bool:
        """Return whether a role renders unlike a made-up one. Many templates print any name."""
        made_up = self._try_render(_sample_chat("zqroleqz user")).lower().replace("zqroleqz", role)
        return self._try_render(_sample_chat(f"{role} user")).lower() != made_up

    def _try_render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Render a chat with the rewrites so far, or return "" if the template refuses it."""
        try:
            return self._render(self.rewrite(messages), tools)
        except Exception:  # a template is a program, and may fail in any way
            return ""
