"""Messages and tools, in OpenAI's shapes."""

import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import from_json

from tokenline.api.body import Body, Validation, expecting
from tokenline.api.fields.output_format import FormatFields
from tokenline.api.fields.reasoning import ReasoningFields
from tokenline.api.guards.parsing import count_objects
from tokenline.request import ImageUrl, Message, NamedTool, joined_content

FunctionName = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class TextPart(Body):
    """A piece of a message's text."""

    type: Literal["text"]
    text: str


class RefusalPart(Body):
    """A refusal in an earlier reply. The model reads it as text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageSource(Body):
    """Where an image's file is."""

    accepted = ("detail",)  # the model's processor alone chooses the resolution

    url: str = Field(min_length=1, description="A data URL, or an address on a listed host.")


class ImagePart(Body):
    """An image. Some clients send its URL as a plain string."""

    type: Literal["image_url"]
    image_url: ImageSource | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Body):
    """The name and the arguments of an earlier call."""

    name: str
    arguments: Annotated[str | dict[str, Any], expecting("a JSON object, or one as a string")] = {}
    parsed_arguments: Any = None  # the OpenAI SDK sends back what it added itself

    @field_validator("arguments")
    @classmethod
    def _parse(cls, arguments: str | dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """A call that was cut off or garbled must not end the chat when it is sent back."""
        if isinstance(arguments, dict):
            return arguments
        if isinstance(validation := info.context, Validation):
            count = validation.num_objects_in_strings + count_objects(arguments.encode())
            what = "the number of objects and arrays in the calls' arguments"
            validation.settings.check("max_json_objects", count, what, "messages")
            validation.num_objects_in_strings = count
        with contextlib.suppress(ValueError):
            if isinstance(parsed := from_json(arguments.strip() or "{}"), dict):
                return parsed
        return {"arguments": arguments}


class ToolCall(Body):
    """A call that the assistant made in an earlier turn."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class ChatMessage(Body):
    """One turn of a chat, which may be one of our own replies sent back."""

    no_ops = {"audio": [], "function_call": [], "tools": [[]]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[ContentPart], Field(fail_fast=True)] | None,
        expecting(
            'a string, or a list of parts like {"type": "text", "text": ...} and '
            '{"type": "image_url", "image_url": {"url": ...}}'
        ),
    ] = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Clients send a reply's message back whole, with these in it.
    refusal: str | None = None
    annotations: list[Any] = []
    parsed: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        parts = self.content if isinstance(self.content, list) else []
        if self.role not in ("user", "tool") and any(isinstance(p, ImagePart) for p in parts):
            raise ValueError(f"a message from the {self.role} cannot hold an image")
        return self

    def to_message(self, index: int) -> Message:
        """Return the message as a `Request` holds it. `index` is its place in `messages`."""
        content: object = self.content
        if isinstance(self.content, list):
            content = joined_content(
                ImageUrl(part.url, f"messages[{index}].content[{i}].image_url")
                if isinstance(part, ImagePart)
                else part.text
                for i, part in enumerate(self.content)
            )
        if content is None and not self.tool_calls:
            content = self.refusal or ""
        calls = [
            call.model_dump(
                exclude={"index": True, "function": {"parsed_arguments"}}, exclude_none=True
            )
            for call in self.tool_calls
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


Messages = Annotated[list[ChatMessage], Field(fail_fast=True), Field(min_length=1)]


class Function(Body):
    """A function that the model may call, with a JSON schema of its parameters."""

    no_ops = {"defer_loading": [False]}

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    """One entry of `tools`."""

    no_ops = Function.no_ops

    type: Literal["function"] = "function"
    function: Function


class ChosenFunction(Body):
    """A function, by its name in `tools`."""

    name: str


class ChosenTool(Body):
    """`tool_choice` when it names one tool, or an entry of `allowed_tools`."""

    type: Literal["function"] = "function"
    function: ChosenFunction


class AllowedTools(Body):
    """The tools that may be called, and whether one of them must be."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(fail_fast=True)]


class AllowedToolsChoice(Body):
    """`tool_choice` when only some of the tools on offer may be called."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(FormatFields, ReasoningFields):
    """What goes with `messages`."""

    chat_template_kwargs: dict[str, Any] = {}
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | ChosenTool | AllowedToolsChoice,
        expecting(
            'auto, none, required, {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
        ),
    ] = "auto"
    parallel_tool_calls: bool = True

    def chat_fields(self, messages: list[ChatMessage] | None) -> dict[str, Any]:
        """These fields and the messages, as arguments for `build_request`."""
        return {
            "messages": messages and [m.to_message(i) for i, m in enumerate(messages)],
            "chat_template_kwargs": self.chat_template_kwargs,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools],
            "parallel_tool_calls": self.parallel_tool_calls,
            **self.format_fields(),
            **self.reasoning_fields(),
            **self._choice_fields(),
        }

    def _choice_fields(self) -> dict[str, Any]:
        choice = self.tool_choice
        if isinstance(choice, AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return {"tool_choice": choice.allowed_tools.mode, "allowed_tools": names}
        if isinstance(choice, ChosenTool):
            return {"tool_choice": NamedTool(choice.function.name)}
        return {"tool_choice": choice}
