"""A request's messages and their blocks, and the chat that a template takes in their place."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenline.api.anthropic.signature import omitted_reasoning
from tokenline.api.body import Body
from tokenline.api.turns import assistant_message, past_call
from tokenline.errors import UnsupportedError, shown
from tokenline.request import ImageUrl, Message, Part, joined_content

# Claude Code opens its instructions with this line, and some versions change it on each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Cacheable(Body):
    """An object that may carry `cache_control`.

    Its `content` or `system` may be a string, which stands for one text block.
    """

    accepted: ClassVar[Collection[str]] = ("cache_control",)  # every prefix is cached anyway

    def _unknown_paths(self, data: dict[str, Any]) -> Iterator[str]:
        plain = [name for name in ("content", "system") if isinstance(data.get(name), str)]
        return super()._unknown_paths(data | dict.fromkeys(plain))


def blocks_of(*kinds: str) -> BeforeValidator:
    """Takes a string for a text block, and refuses a kind of block that is not among `kinds`."""

    def validate(content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list) or not all(isinstance(item, dict) for item in content):
            raise ValueError("should be a string or a list of blocks")
        for block in content:
            if (kind := block.get("type")) not in kinds:
                advice = f"the types here are {', '.join(kinds)}"
                message = f"a block of the type {shown(kind)} is not supported: {advice}"
                raise UnsupportedError(message, param="messages")
        return content

    return BeforeValidator(validate)


class Text(Cacheable):
    """A block of plain text."""

    accepted = (
        *Cacheable.accepted,
        "citations",
        "parsed_output",
    )  # the SDK sends back what it parsed

    type: Literal["text"]
    text: str


Texts = Annotated[list[Text], Field(fail_fast=True), blocks_of("text")]


class DocumentSource(Cacheable):
    """A document's body, as one string or as text blocks."""

    accepted = ("media_type",)

    type: Literal["text", "content"]
    data: str = ""
    content: Texts = []


class Document(Cacheable):
    """A text document. The model reads its title, its context and its body."""

    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        body = self.source.data or _text_of(self.source.content)
        return "\n".join(filter(None, [self.title, self.context, body]))


class SearchResult(Cacheable):
    """A passage that the client found. The model reads its title, source and text."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _text_of(self.content)])


class ToolReference(Cacheable):
    """What a search for tools found. The model has been shown every tool, so a name is enough."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class ImageSource(Cacheable):
    """An image's file, as base64 or by its URL. The file's own bytes say what format it has."""

    accepted = ("media_type", "file_id")  # with only an id, the engine says what is lacking

    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""


class Image(Cacheable):
    """An image from the user, or in a tool's result."""

    type: Literal["image"]
    source: ImageSource

    @property
    def url(self) -> str:
        source = self.source
        return f"data:;base64,{source.data}" if source.type == "base64" else source.url


Readable = Text | Document | SearchResult | ToolReference
_READABLE = ("text", "document", "search_result", "tool_reference")


class ToolResult(Cacheable):
    """What a tool returned for an earlier call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Readable | Image, Field(discriminator="type")]],
        Field(fail_fast=True),
        blocks_of(*_READABLE, "image"),
    ] = []
    is_error: bool = False

    def message(self, path: str) -> Message:
        """Return the result as a tool's message. `path` is this block's place in the body."""
        parts = _parts_of((f"{path}.content[{i}]", block) for i, block in enumerate(self.content))
        if self.is_error:  # templates have no place for that, so the text says it
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}")
        return {"role": "tool", "content": joined_content(parts), "tool_call_id": self.tool_use_id}


class ToolUse(Cacheable):
    """A call that the assistant made in an earlier turn."""

    accepted = (*Cacheable.accepted, "caller")

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class Thinking(Cacheable):
    """The `data` of a redacted block is for another server to read, and is named as ignored."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


Block = Annotated[Readable | Image | ToolResult | ToolUse | Thinking, Field(discriminator="type")]
_BLOCKS_BY_ROLE = {
    "system": ("text",),
    "user": (*_READABLE, "image", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


class Turn(Cacheable):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block],
        Field(fail_fast=True),
        blocks_of(*dict.fromkeys(kind for kinds in _BLOCKS_BY_ROLE.values() for kind in kinds)),
    ]

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        for block in self.content:
            if block.type not in _BLOCKS_BY_ROLE[self.role]:
                raise ValueError(f"a message from the {self.role} cannot hold {block.type}")
        return self


def chat_messages(system: Sequence[Text], turns: Sequence[Turn]) -> list[Message]:
    """Return the chat in OpenAI's shape.

    Neighbouring turns of one role count as one, as they do for Anthropic.
    """
    messages = _instructions(system)
    for role, run in groupby(enumerate(turns), key=lambda numbered: numbered[1].role):
        by_path = {
            f"messages[{i}].content[{j}]": block
            for i, turn in run
            for j, block in enumerate(turn.content)
        }
        blocks = list(by_path.values())
        if role == "assistant":
            messages.append(_reply(blocks))
        else:
            messages += _user_messages(by_path) if role == "user" else _instructions(blocks)
    return messages


def _instructions(blocks: Sequence[Block]) -> list[Message]:
    texts = (_BILLING_LINE.sub("", block.text) for block in blocks if isinstance(block, Text))
    text = "\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []


def _user_messages(by_path: Mapping[str, Block]) -> list[Message]:
    """Results come first, because templates want them right after their calls."""
    messages = [b.message(path) for path, b in by_path.items() if isinstance(b, ToolResult)]
    if (content := joined_content(_parts_of(by_path.items()))) or not messages:
        messages.append({"role": "user", "content": content})
    return messages


def _reply(blocks: Sequence[Block]) -> Message:
    """A reply's blocks were cut from one text, so nothing goes between them."""
    text = "".join(block.text for block in blocks if isinstance(block, Text))
    calls = [past_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
    reasoning = "".join(
        block.thinking or omitted_reasoning(block.signature)
        for block in blocks
        if isinstance(block, Thinking)
    )
    return assistant_message(text, reasoning, calls)


def _parts_of(blocks_with_paths: Iterable[tuple[str, Block]]) -> list[Part]:
    return [
        ImageUrl(block.url, f"{path}.source") if isinstance(block, Image) else block.text
        for path, block in blocks_with_paths
        if isinstance(block, Readable | Image)
    ]


def _text_of(blocks: Iterable[Text]) -> str:
    return "\n".join(block.text for block in blocks)
