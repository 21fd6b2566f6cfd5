"""The body of a request for a message, and its way into a `Request`."""

import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tokenline.api.anthropic.content import Cacheable, Texts, Turn, chat_messages
from tokenline.api.body import Body
from tokenline.api.dialect import DialectSampling
from tokenline.api.fields.chat import FunctionName
from tokenline.api.fields.generation import StopString
from tokenline.api.turns import check_length
from tokenline.errors import BadRequestError
from tokenline.request import Message, NamedTool, Request
from tokenline.settings import Settings

_HELLO: Any = [{"role": "user", "content": "Hello!"}]


class Tool(Cacheable):
    """A function, or with a `type` of its own one of Anthropic's tools, which is left out."""

    # A deferred tool is shown from the start, so the prompt's prefix stays the same.
    accepted = (*Cacheable.accepted, "defer_loading", "eager_input_streaming")

    type: str = "custom"
    name: FunctionName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_function(self) -> bool:
        return self.type == "custom"

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        if self.is_function and (self.name is None or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        return self

    def _unknown_paths(self, data: dict[str, Any]) -> Iterator[str]:
        return super()._unknown_paths(data if self.is_function else {})

    def function(self) -> dict[str, Any]:
        fields = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": given}


class ToolChoice(Body):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type tool needs a name")
        return self

    def request_fields(self) -> dict[str, Any]:
        choices = {"any": "required", "tool": NamedTool(self.name or "")}
        return {
            "tool_choice": choices.get(self.type, self.type),
            "parallel_tool_calls": not self.disable_parallel_tool_use,
        }


class ThinkingConfig(Body):
    """Whether the model reasons, for how long, and whether the reply shows it."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0, description="Then the block is closed.")
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    def request_fields(self) -> dict[str, Any]:
        """An effort beside `disabled` is meant for the answer, and must not turn thinking on."""
        if self.type == "disabled":
            return {"thinking": False, "reasoning_effort": "none"}
        return {"thinking": True, "reasoning_budget": self.budget_tokens}


class OutputFormat(Body):
    """The JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """The effort of reasoning, and the format of the answer."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    """Who the request is for."""

    user_id: str | None = Field(None, description="A user stays on one version of an adapter.")


class TokenCountBody(DialectSampling, Cacheable):
    """All of a request for a message, but with no need for `max_tokens`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"messages": _HELLO}]})
    accepted = (*Cacheable.accepted, "service_tier", "speed", "inference_geo")

    model: str | None = Field(None, description="The base model, by default, or an adapter.")
    system: Texts = []
    messages: Annotated[list[Turn], Field(fail_fast=True), Field(min_length=1)]
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = Field(None, description="Default: the model's own.")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="Now output_config.format.")
    stop_sequences: Annotated[list[StopString], Field(fail_fast=True)] = []
    metadata: Metadata = Metadata.model_construct()
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    n: Literal[1] = 1

    def ignored_tools(self) -> list[str]:
        tools = enumerate(self.tools)
        return [f"tools[{i}].{tool.type}" for i, tool in tools if not tool.is_function]

    def to_request(self, adapter: str | None, settings: Settings) -> Request:
        messages, options = _with_prefill(chat_messages(self.system, self.messages))
        check_length(messages, settings, "messages")
        output_format = self.output_config.format or self.output_format
        if output_format and options.get("continue_final_message") is True:
            message = "output_config.format cannot go with a prefill: it holds a whole answer"
            raise BadRequestError(message, param="output_config.format")
        tools = {i: tool for i, tool in enumerate(self.tools) if tool.is_function}
        given = {
            "stop": self.stop_sequences or None,
            "user": self.metadata.user_id,
            "reasoning_effort": self.output_config.effort,
            "json_schema": output_format and output_format.schema_,
            **(self.thinking.request_fields() if self.thinking else {}),
        }
        return self.build_request(
            id=f"msg_{secrets.token_hex(16)}",
            adapter=adapter,
            messages=messages,
            chat_template_kwargs=options | self.chat_template_kwargs,
            tools=[tool.function() for tool in tools.values()],
            tool_params={tool.name: f"tools[{i}].input_schema" for i, tool in tools.items()},
            fit_max_tokens=True,
            schema_param="output_config.format",
            **self.tool_choice.request_fields(),
            **{name: value for name, value in given.items() if value is not None},
        )


class MessageBody(TokenCountBody):
    """A request for the assistant's next message."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": _HELLO, "max_tokens": 32}]}
    )

    max_tokens: int = Field(ge=0, description="It is cut to what the context has room for.")


def _with_prefill(messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
    """A last message from the assistant is continued. Also gives the template's option for that."""
    if not messages or messages[-1]["role"] != "assistant":
        return messages, {}
    last = messages[-1]
    if "tool_calls" in last:
        message = "messages ends with a tool_use block, which needs a tool_result after it"
        raise BadRequestError(message, param="messages")
    if last["content"]:
        return messages, {"continue_final_message": True}
    if "reasoning_content" in last:
        return messages, {"continue_final_message": "reasoning_content"}
    return messages[:-1], {}
