"""The items of a request's `input`. Each gives the form in which it is stored and listed."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, model_validator

from tokenline.api.body import Body
from tokenline.api.replies import Json
from tokenline.api.responses.tools import Tool, echoed
from tokenline.api.responses.unions import by_type, marked, tag
from tokenline.request import LEFT_OUT_NOTE

# Clients send a reply's items back whole, with these in them.
_SENT_BACK: tuple[str, ...] = (
    "status",
    "phase",
    "caller",
    "created_by",
    "parsed_arguments",
    "encrypted_content",
)


class TextPart(Body):
    """A piece of a message's text, or of a call's output."""

    accepted = ("annotations", "logprobs", "parsed")  # of a reply that is sent back

    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Body):
    """A refusal in an earlier reply. The model reads it as text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Body):
    """An image from the user, or in a call's output."""

    accepted = ("file_id",)  # with only an id, the engine says what is lacking

    type: Literal["input_image"]
    image_url: str = Field("", description="A data URL, or an address on a listed host.")
    detail: str = Field("auto", description="The model's processor alone chooses the resolution.")


class FilePart(Body):
    """A file in a call's output. The model gets a note, and its fields are named as ignored."""

    text: ClassVar[str] = LEFT_OUT_NOTE

    type: Literal["input_file"]


_Parts = (
    Annotated[TextPart, tag("input_text")]
    | Annotated[TextPart, tag("output_text")]
    | Annotated[TextPart, tag("text")]
    | Annotated[RefusalPart, tag("refusal")]
    | Annotated[ImagePart, tag("input_image")]
)
ContentPart = Annotated[
    _Parts, by_type("a text or image part, as files and audio are not supported")
]
OutputPart = Annotated[
    _Parts | Annotated[FilePart, tag("input_file")],
    by_type("a text, image or file part"),
]
Content = Annotated[
    Annotated[str, tag("string")]
    | Annotated[list[ContentPart], Field(fail_fast=True), tag("list")],
    by_type("a string or a list of parts"),
]
Output = Annotated[
    Annotated[str, tag("string")] | Annotated[list[OutputPart], Field(fail_fast=True), tag("list")],
    by_type("a string or a list of parts"),
]


def _input_parts(content: Content | Output) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [
        part.model_dump()
        if isinstance(part, ImagePart)
        else {"type": "input_text", "text": part.text}
        for part in content
    ]


class Item(Body):
    """What all items have."""

    accepted = _SENT_BACK

    id: str | None = None


class MessageItem(Item):
    """One message of the chat."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        if self.role != "user" and any(isinstance(part, ImagePart) for part in self.content):
            raise ValueError(f"a message from the {self.role} cannot hold an image")
        return self

    def stored(self) -> Json:
        parts = _input_parts(self.content)
        if self.role == "assistant":
            parts = [part | {"type": "output_text", "annotations": []} for part in parts]
        return {"type": self.type, "role": self.role, "content": parts}


class FunctionCallItem(Item):
    """A call of a function that the assistant made in an earlier turn."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def stored(self) -> Json:
        return self.model_dump(exclude_none=True)


class CustomCallItem(Item):
    """A call of a custom tool, whose input is free text."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def stored(self) -> Json:
        return self.model_dump(exclude_none=True)


class CallOutputItem(Item):
    """What a tool returned for an earlier call."""

    accepted = (*_SENT_BACK, "name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Output

    def stored(self) -> Json:
        output = self.output if isinstance(self.output, str) else _input_parts(self.output)
        return {"type": self.type, "call_id": self.call_id, "output": output}


class ReasoningPart(Body):
    """A piece of earlier reasoning, or of its summary."""

    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(Item):
    """The reasoning of an earlier turn, which a client sends back."""

    type: Literal["reasoning"]
    summary: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []
    content: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []

    def stored(self) -> Json:
        return {
            "type": self.type,
            "summary": [{"type": "summary_text", "text": part.text} for part in self.summary],
            "content": [{"type": "reasoning_text", "text": part.text} for part in self.content],
        }


class AdditionalTools(Item):
    """Offers tools as `tools` does, but stays in the chat. Codex uses it for some models."""

    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Annotated[list[Tool], Field(fail_fast=True)]

    def stored(self) -> Json:
        return {"type": self.type, "role": self.role, "tools": echoed(self.tools)}


class ItemReference(Body):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


class HostedItem(Body):
    """The trace of a tool that another server ran, such as a web search. It is left out."""

    type: str

    def _unknown_paths(self, data: Json) -> Any:
        return ()  # the whole item is named instead


_HOSTED_ENDINGS = ("_call", "_call_output", "_search_output", "_list_tools")
_KINDS = {
    "message": "message",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "reasoning": "reasoning",
    "additional_tools": "additional_tools",
    "item_reference": "item_reference",
}


def _kind(item: Any) -> str:
    if not isinstance(item, dict):
        return ""
    is_reference = "id" in item and "role" not in item
    kind = str(item.get("type") or ("item_reference" if is_reference else "message"))
    return marked(_KINDS.get(kind, "hosted" if kind.endswith(_HOSTED_ENDINGS) else None))


InputItem = Annotated[
    Annotated[MessageItem, tag("message")]
    | Annotated[FunctionCallItem, tag("function_call")]
    | Annotated[CustomCallItem, tag("custom_tool_call")]
    | Annotated[CallOutputItem, tag("output")]
    | Annotated[ReasoningItem, tag("reasoning")]
    | Annotated[AdditionalTools, tag("additional_tools")]
    | Annotated[ItemReference, tag("item_reference")]
    | Annotated[HostedItem, tag("hosted")],
    Discriminator(
        _kind,
        custom_error_type="wrong_kind",
        custom_error_message=f"should be an item whose type is one of {', '.join(_KINDS)}",
    ),
]
Input = Annotated[
    Annotated[str, tag("string")] | Annotated[list[InputItem], Field(fail_fast=True), tag("list")],
    by_type("a string or a list of items"),
]
