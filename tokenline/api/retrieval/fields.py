"""The fields that embeddings and rerank share: the model, its prompt, and truncation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenline.api.body import NoOps, expecting
from tokenline.api.dialect import DialectBody

# Other servers' options that would change a result, with the values at which they do nothing.
POOLING_OPTIONS: NoOps = {
    "adapter": [],
    "add_special_tokens": [True],
    "chat_template_kwargs": [{}],
    "padding": ["do_not_pad"],
    "use_activation": [True],
}
Truncate = Annotated[
    bool | Literal["NONE", "START", "END"], expecting('true, false, "NONE", "START" or "END"')
]


class PoolingBody(DialectBody):
    """What both routes take, besides their texts."""

    accepted = ("priority", "request_id", "cache_salt")

    model: str | None = Field(None, description="The model's name, or an adapter's.")
    user: str | None = None
    prompt_name: str | None = Field(None, description="One of the model's own prompts.")
    instruction: str | None = Field(None, description="A prompt in place of the model's own.")
    truncate: Truncate = Field(False, description="Cut an input that is too long, at this end.")
    truncation: bool = Field(False, description="The same as truncate.")
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut each input to this many tokens; -1 is as many as fit."
    )
    truncation_side: Literal["left", "right"] = "right"

    @model_validator(mode="after")
    def _check_one_prompt(self) -> Self:
        if len(given := self.prompt_fields) > 1:
            raise ValueError(f"{' and '.join(given)} each choose the prompt, so send only one")
        return self

    @property
    def prompt_fields(self) -> list[str]:
        return sorted(self.model_fields_set & {"prompt_name", "input_type", "instruction"})

    def request_fields(self, *, truncates: bool = False) -> dict[str, Any]:
        """For a `PoolingRequest`. `truncates` says that another field has asked for truncation."""
        truncate_tokens = self.truncate_prompt_tokens
        is_asked = truncates or self.truncation or self.truncate not in (False, "NONE")
        if truncate_tokens is None and is_asked:
            truncate_tokens = -1
        return {
            "model": self.model,
            "user": self.user,
            "prompt_name": self.prompt_name,
            "instruction": self.instruction,
            "truncate_tokens": truncate_tokens,
            "keeps_end": self.truncate == "START" or self.truncation_side == "left",
        }
