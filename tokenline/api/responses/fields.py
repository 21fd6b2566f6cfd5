"""The body of `POST /v1/responses`, its way into a `Request`, and what a response repeats of it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from tokenline.api.body import Body, Validation, invalid_field
from tokenline.api.dialect import DialectSampling
from tokenline.api.fields.output_format import StructuredFields
from tokenline.api.fields.reasoning import Reasoning, ReasoningFields
from tokenline.api.replies import Json
from tokenline.api.responses.input_items import Input
from tokenline.api.responses.tools import (
    EchoedSchema,
    Tool,
    Toolbox,
    ToolChoice,
    echoed,
    ignored_tool_fields,
)
from tokenline.api.responses.unions import without_tags
from tokenline.contract import Sampling
from tokenline.errors import BadRequestError
from tokenline.request import Request

_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Body):
    """Whether the answer is free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: EchoedSchema | None = Field(None, alias="schema")
    strict: bool = False

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("schema goes with the type json_schema, and only with it")
        return self

    def echoed(self) -> Json:
        return {"type": self.type} if self.schema_ is None else self.model_dump(by_alias=True)


class TextOptions(Body):
    """The options for the answer's text."""

    format: TextFormat = TextFormat(type="text", schema=None)
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Reasoning):
    """The options for reasoning. It is always sent in full, and never as a summary."""

    accepted = ("context",)

    summary: Literal["none", "auto", "concise", "detailed"] | None = None


class ResponseBody(DialectSampling, ReasoningFields, StructuredFields):
    """OpenAI's fields, and beside them those of the other routes for sampling and reasoning."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 32}]}
    )
    accepted = (
        "client_metadata",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "stream_options",
    )
    no_ops = {**DialectSampling.no_ops, "conversation": [], "add_special_tokens": [False]}

    model: str | None = Field(None, description="The base model, by default, or an adapter.")
    input: Input = []
    instructions: str | None = Field(None, description="The next response does not inherit them.")
    previous_response_id: str | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=0, description="Counts only hosted tools.")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    max_output_tokens: int | None = Field(None, ge=0, description="Is cut to fit the context.")
    n: Literal[1] = 1
    include: Annotated[list[str], Field(fail_fast=True)] = []
    top_logprobs: int = Field(0, ge=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    store: bool = True
    background: bool = False
    metadata: dict[str, Any] = Field({}, max_length=16)
    prompt_cache_key: str | None = Field(None, description="Prefixes are cached with or without.")
    safety_identifier: str | None = None

    @classmethod
    def parse(cls, data: Any, validation: Validation | None = None) -> Self:
        try:
            return cls.model_validate(data, context=validation)
        except ValidationError as error:
            raise invalid_field(without_tags(error.errors()[0])) from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.background and not self.store:
            raise BadRequestError("a background response needs store to be true", param="store")
        if not all(isinstance(value, str) for value in self.metadata.values()):
            raise BadRequestError("metadata: each value should be a string", param="metadata")
        return self

    def to_request(
        self, response_id: str, adapter: str | None, messages: list[Json], toolbox: Toolbox
    ) -> Request:
        if not messages:
            raise BadRequestError("input is needed", param="input", code="missing_field")
        return self.build_request(
            id=response_id,
            adapter=adapter,
            user=self.user or self.safety_identifier or self.prompt_cache_key,
            messages=messages,
            chat_template_kwargs=self.chat_template_kwargs,
            max_tokens=self._max_tokens,
            fit_max_tokens=True,
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
            tools=toolbox.functions,
            tool_params=toolbox.params,
            parallel_tool_calls=self.parallel_tool_calls,
            **toolbox.choice_fields(self.tool_choice),
            **self.reasoning_fields(),
            **self._format_fields(),
        )

    def ignored(self) -> Iterator[str]:
        """Yield the fields that are accepted, and have no effect.

        Agents send them as a matter of course, so a refusal would lock them out.
        """
        yield from ignored_tool_fields(self.tools, "tools")
        if self.text.verbosity != "medium":
            yield "text.verbosity"
        if self.reasoning.summary in ("concise", "detailed"):
            yield "reasoning.summary"
        if self.truncation == "auto":
            yield "truncation"

    def echoed(self, sampling: Sampling) -> Json:
        """Return the fields that a response repeats from its request.

        `sampling` has the model's defaults filled in.
        """
        repeated = {"instructions", "previous_response_id", "parallel_tool_calls", "max_tool_calls"}
        repeated |= {"top_logprobs", "store", "background", "metadata"}
        repeated |= {"user", "prompt_cache_key", "safety_identifier"}
        choice = self.tool_choice
        return self.model_dump(include=repeated) | {
            "tools": echoed(self.tools),
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_none=True),
            "text": {"format": self.text.format.echoed(), "verbosity": "medium"},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "max_output_tokens": self._max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "truncation": "disabled",
            "service_tier": "default",
        }

    def _format_fields(self) -> Json:
        answer, param = self.text.format, "text.format"
        if answer.type == "text":
            return self.structured_fields()
        self.structured_fields(param)  # refuses a second constraint
        schema = {"type": "object"} if answer.schema_ is None else answer.schema_
        return {"json_schema": schema, "strict_schema": answer.strict, "schema_param": param}

    @property
    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
