"""A chat template, and what it can take.

Templates drop what they do not know without a word. So each is tried once on sample chats, and
whatever it would drop is rewritten into a form that it keeps.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from tokenline.errors import BadRequestError, first_line, shown
from tokenline.request import Message, Request, Tool
from tokenline.text.prompt import tool_text

Source = str | Mapping[str, str]  # one template, or several by name
Rewrite = Callable[[Sequence[Message]], Sequence[Message]]

_QUESTION = {"role": "user", "content": "sample_question"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "sample_description",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_CALL = {"name": "sample_tool", "arguments": {"key": "sample_argument"}}
_HISTORY: list[Message] = [
    _QUESTION,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call_0", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "call_0", "name": "sample_tool", "content": "sample_result"},
]


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: Source) -> None:
        self._tokenizer = tokenizer
        self.source = source
        system = {"role": "system", "content": "sample_system"}
        self._takes_system = self._keeps(["sample_system"], [system, _QUESTION])
        self.takes_tools = self._keeps(["sample_description"], [_QUESTION], [_TOOL])
        self._takes_tools_in_message = self._keeps(
            ["sample_description"], [{**system, "tools": [_TOOL]}, _QUESTION]
        )
        rewrites: list[Rewrite] = [
            tool_text.history_with_content,
            list,
            tool_text.history_with_short_ids,
        ]
        if self.mentions("metadata") and self.mentions("observation"):
            rewrites.append(tool_text.history_for_glm)
        self._rewrite_history: Rewrite = tool_text.history_as_text
        for rewrite in rewrites:
            if self._keeps(["sample_argument", "sample_result"], rewrite(_HISTORY), [_TOOL]):
                self._rewrite_history = rewrite
                break

    def mentions(self, word: str) -> bool:
        sources = [self.source] if isinstance(self.source, str) else self.source.values()
        return any(word in source for source in sources)

    def check(self) -> None:
        """Raises if the template is broken. One may refuse the sample chat on purpose."""
        try:
            text = self._apply([_QUESTION])
        except jinja2.TemplateError as error:
            if type(error) is not jinja2.TemplateError:
                raise
        else:
            if _QUESTION["content"] not in text.lower():
                raise ValueError("it leaves out the user's message")

    def render(self, request: Request) -> str:
        if reserved := _reserved_names() & request.chat_template_kwargs.keys():
            message = f"chat_template_kwargs cannot set {shown(min(reserved))}"
            raise BadRequestError(message, param="chat_template_kwargs")
        if not request.messages:
            raise BadRequestError("messages is empty", param="messages")
        messages = self._rewrite_history(request.messages)
        if not self.mentions("developer"):
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        tools = request.tools
        if tools and not self.takes_tools:
            if self._takes_tools_in_message:
                messages = [{"role": "system", "content": "", "tools": tools}, *messages]
            else:
                role = "system" if self._takes_system else "user"
                description = tool_text.describe_tools(request)
                messages = tool_text.with_instructions(messages, description, role=role)
            tools = ()
        options = dict(request.chat_template_kwargs)
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        try:
            return self._apply(messages, tools, options)
        except Exception as error:  # a template is a program, and may fail in any way
            message = f"the chat template refused the messages: {first_line(error)[:500]}"
            raise BadRequestError(message, param="messages") from error

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
    ) -> str:
        source = self.source
        if not isinstance(source, str):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        text: str = self._tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tools=[_complete(tool) for tool in tools] or None,
            chat_template=source,
            tokenize=False,
            **(options or {}),
        )
        return text

    def _keeps(
        self, words: Sequence[str], messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> bool:
        try:
            text = self._apply(messages, tools)
        except Exception:
            return False
        return all(word in text for word in words)


def _complete(tool: Tool) -> dict[str, Any]:
    """With the two keys that a request may leave out, and that templates read unasked."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


@functools.cache
def _reserved_names() -> set[str]:
    from transformers import PreTrainedTokenizerBase

    return {
        *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
        *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
        *("messages", "conversations", "raise_exception", "strftime_now"),
        *("namespace", "range", "dict"),
    } - {"documents", "kwargs", "add_generation_prompt", "continue_final_message"}
