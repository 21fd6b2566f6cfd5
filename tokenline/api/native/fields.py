"""The body of a native request."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from tokenline.api.chat_fields import ChatFields, Messages
from tokenline.api.fields import PromptField, SamplingFields, expecting
from tokenline.request import Request


class StreamBody(SamplingFields, ChatFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]}
    )

    prompt: PromptField | None = None
    messages: Messages | None = None
    adapter: Annotated[
        str | dict[str, float] | None, expecting("a name, or an object from names to weights")
    ] = None
    logprobs: int | None = Field(None, ge=0, description="How many alternatives for each token.")
    resumable: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("exactly one of prompt and messages is needed")
        if self.messages is None and self.chat_template_kwargs:
            raise ValueError("chat_template_kwargs goes with messages, not with a prompt")
        return self

    def to_request(self) -> Request:
        return self.build_request(
            prompt=self.prompt,
            adapter=self.adapter,
            logprobs=self.logprobs,
            **self.chat_fields(self.messages),
        )
