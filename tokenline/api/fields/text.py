"""vLLM's fields for how a prompt becomes ids, and ids the reply's text."""

from typing import Any, Literal

from pydantic import Field, field_validator

from tokenline.api.body import Body

ID_BYTES = 7  # of a token id in JSON


class TextFields(Body):
    """What is cut from the prompt, and what is kept in the reply."""

    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep this many tokens; -1 is as many as leave max_tokens room."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        None, description="Where tokens are cut off. Default: left, after any begin token."
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = Field(False, description="Send the prompt's ids, and the reply's.")

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _check_truncation(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("should be -1, or at least 1")
        return count

    def text_fields(self) -> dict[str, Any]:
        """Return these fields as arguments for `build_request`."""
        return {
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "truncation_side": self.truncation_side,
            "include_stop": self.include_stop_str_in_output,
            "skip_special_tokens": self.skip_special_tokens,
        }
