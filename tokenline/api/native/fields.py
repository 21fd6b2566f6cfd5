"""The body of a native request."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from tokenline.api.body import expecting
from tokenline.api.fields.chat import ChatFields, Messages
from tokenline.api.fields.generation import PromptField, SamplingFields
from tokenline.api.fields.reasoning import ReasoningFields
from tokenline.api.fields.text import TextFields
from tokenline.request import Request

MAX_BLEND_NAMES = 64  # the registry has the true limit; this one spares checking them all


def _check_blend(adapter: Any) -> Any:
    if isinstance(adapter, dict) and len(adapter) > MAX_BLEND_NAMES:
        raise ValueError(f"a blend cannot have {len(adapter)} adapters")
    return adapter


class StreamBody(SamplingFields, ChatFields, TextFields):
    """The fields of `/v1/stream`, the `/bento` methods and `LLM`. An unknown one is refused."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )

    prompt: PromptField | None = None
    suffix: str = Field("", description="The text after the gap that the reply is to fill.")
    messages: Messages | None = None
    adapter: Annotated[
        str | dict[str, float] | None,
        expecting("a name, or an object from names to weights"),
        BeforeValidator(_check_blend),
    ] = None
    logprobs: int | None = Field(None, ge=0, description="How many alternatives for each token.")
    resumable: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("exactly one of prompt and messages is needed")
        if self.suffix and self.prompt is None:
            raise ValueError("suffix goes with a prompt, not with messages")
        for name in ("chat_template_kwargs", *ReasoningFields.model_fields):
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if self.messages is None and is_set:
                raise ValueError(f"{name} goes with messages, not with a prompt")
        return self

    def to_request(self) -> Request:
        return self.build_request(
            prompt=self.prompt,
            suffix=self.suffix,
            adapter=self.adapter,
            logprobs=self.logprobs,
            **self.chat_fields(self.messages),
            **self.text_fields(),
        )
