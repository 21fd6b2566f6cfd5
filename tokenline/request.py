"""The one validated request that every dialect hands to the engine."""

import hashlib
import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, TypeVar

from tokenline.callers import ANYONE, Caller
from tokenline.contract import PreparedImage, Sampling
from tokenline.errors import BadRequestError, shown

# OpenAI's shapes, as chat templates take them: a call's `arguments` is a dict, and `content` is a
# string, or a list of `Part`s if the message holds an image.
Message = Mapping[str, Any]
Tool = Mapping[str, Any]

# What the model reads in the place of an image or a file that a tool returned, and it cannot read.
LEFT_OUT_NOTE = "[An image or file was left out here, as the model cannot read it.]"


@dataclass(frozen=True, eq=False)
class ImageUrl:
    """An image in a message, as a dialect gives it. The engine swaps it for a `PreparedImage`."""

    url: str = field(repr=False)  # a data URL or a web address; empty if the part had neither
    param: str  # the field that it came in, for errors


Part = str | ImageUrl | PreparedImage
P = TypeVar("P", bound=Part)


def joined_content(parts: Iterable[Part]) -> str | list[Part]:
    """Make a message's `content`. Texts that follow each other are joined by a line break."""
    joined: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        neighbours = list(run)
        joined += ["\n".join(map(str, neighbours))] if is_text else neighbours
    texts = [part for part in joined if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(joined) else joined


def parts_of(messages: Iterable[Message] | None, kind: type[P]) -> list[P]:
    """Return the messages' parts of one kind, in order. A string counts as one text part."""
    contents = (message.get("content") for message in messages or ())
    lists = (content if isinstance(content, list) else [content] for content in contents)
    return [part for parts in lists for part in parts if isinstance(part, kind)]


@dataclass(frozen=True)
class NamedTool:
    """`tool_choice` when it names the function to call."""

    name: str


@dataclass(frozen=True)
class Pattern:
    """What an answer is held to, other than a JSON schema."""

    kind: Literal["choice", "regex", "grammar"]
    source: str | Sequence[str]  # the choices, a regular expression, or a grammar in Lark
    param: str  # the field that it came in, for errors


@dataclass(frozen=True, kw_only=True)
class Request:
    """Types and ranges are checked. What depends on the model is left to the engine."""

    # Whoever knows it can read or cancel the stream, so it cannot be guessed. The requests made
    # from one list of prompts share theirs.
    id: str = field(default_factory=lambda: f"gen-{secrets.token_hex(16)}")
    caller: Caller = ANYONE
    user: str | None = None  # the end user, who stays on one version when traffic is split
    cache_salt: str | None = None  # requests with different salts share no cached prefix
    prompt: str | Sequence[int] | None = None  # exactly one of `prompt` and `messages` is set
    messages: Sequence[Message] | None = None
    suffix: str = ""  # the text after the gap that the reply to `prompt` is to fill
    truncate_prompt_tokens: int | None = None  # keep this many; -1 is as many as fit
    truncation_side: Literal["left", "right"] | None = None  # None is left, but keeps a begin token
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    adapter: str | Mapping[str, float] | None = None
    max_tokens: int | None = None  # None is the model's default, or the rest of the context
    fit_max_tokens: bool = False  # cut `max_tokens` to fit the context, rather than refuse it
    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    unset_sampling: Collection[str] = ()  # fields of `sampling` that take the model's defaults
    stop: Sequence[str] = ()
    include_stop: bool = False  # the text ends with the stop string or token, not before it
    skip_special_tokens: bool = True
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None  # from `response_format`
    strict_schema: bool = False  # refuse `json_schema` unless all of it can be enforced
    schema_param: str = "response_format"  # the field that `json_schema` came in, for errors
    pattern: Pattern | None = None  # never beside `json_schema`
    reasoning_effort: str | None = None  # "none" turns thinking off
    thinking: bool | None = None  # None is as the effort, the budget or else the template has it
    reasoning_budget: int | None = None  # after this many tokens, the reasoning is closed
    include_reasoning: bool = True  # if not, its text is left out of the reply
    tools: Sequence[Tool] = ()
    # By a tool's name, the field that its schema came in, if not that of a chat completion.
    tool_params: Mapping[str, str] = field(default_factory=dict)
    allowed_tools: Sequence[str] | None = None  # the names that may be called; None is all
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    size_bytes: int = 0  # of the body that it came in, as a measure of the work of preparing it

    @property
    def cache_key_salt(self) -> str:
        """What keeps cached prefixes and images apart: the tenant, and the request's own salt."""
        if not (self.caller.tenant or self.cache_salt):
            return ""
        salts = json.dumps([self.caller.tenant, self.cache_salt or ""])
        return hashlib.sha256(salts.encode()).hexdigest()

    @property
    def wants_reasoning(self) -> bool | None:
        """None if no field says. A field that turns it off wins."""
        effort, budget = self.reasoning_effort, self.reasoning_budget
        if self.thinking is False or effort == "none" or budget == 0:
            return False
        return True if self.thinking or effort or budget else None

    def __post_init__(self) -> None:
        names, choice = {tool["function"]["name"] for tool in self.tools}, self.tool_choice
        if len(names) < len(self.tools):
            raise BadRequestError("tools: two functions have the same name", param="tools")
        if names and self.messages is None:
            message = "tools need messages; a prompt has no place for them"
            raise BadRequestError(message, param="tools")
        if choice == "required" and not names:
            message = 'tool_choice is "required", but there are no tools'
            raise BadRequestError(message, param="tool_choice")
        if isinstance(choice, NamedTool) and choice.name not in names:
            message = f"tool_choice names {shown(choice.name)}, which is not among the tools"
            raise BadRequestError(message, param="tool_choice")
        for name in self.allowed_tools or ():
            if name not in names:
                message = f"tool_choice allows {shown(name)}, which is not among the tools"
                raise BadRequestError(message, param="tool_choice")
        if choice == "required" and self.allowed_tools is not None and not self.allowed_tools:
            message = "tool_choice requires a call, but allows no tool"
            raise BadRequestError(message, param="tool_choice")
