"""The fields that dialects share, checked for type and range, and their way into a `Request`."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from tokenline.contract import Sampling
from tokenline.errors import BadRequestError, shown
from tokenline.request import Request


def expecting(expected: str) -> WrapValidator:
    """Give a union one error, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {expected}") from None

    return WrapValidator(validate)


TokenIds = Annotated[list[int], Field(fail_fast=True)]
StopString = Annotated[str, Field(min_length=1)]
PromptField = Annotated[str | TokenIds, expecting("a string or a list of token ids")]


@functools.cache
def _field_names(model: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


class Body(BaseModel):
    """Types are not coerced, an unknown field is refused, and `null` means unset."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        given = {name: value for name, value in data.items() if value is not None}
        # One unknown field is enough to report, however many there are.
        unknown = next((name for name in given if name not in known), None)
        return {name: value for name, value in given.items() if name in known or name == unknown}

    @classmethod
    def parse(cls, data: Any) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise invalid_field(error.errors()[0]) from None


def invalid_field(problem: Mapping[str, Any]) -> BadRequestError:
    """One of pydantic's errors, as a message that names the field, the limit and the value."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param = path.removeprefix(".")[:100] or None
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "extra_forbidden":
        return BadRequestError(f"unknown field {shown(param)}", param=param, code="unknown_field")
    if problem["type"] == "missing":
        return BadRequestError(f"{param or 'a body'} is needed", param=param, code="missing_field")
    if problem["type"] == "model_type":
        reason = "should be an object"
    if param is None:
        return BadRequestError(reason)
    return BadRequestError(f"{param}: {reason} (got {shown(problem['input'])})", param=param)


class SamplingFields(Body):
    max_tokens: int | None = Field(None, ge=0, description="Default: the rest of the context.")
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, lt=2**31)
    temperature: float = Field(1.0, ge=0, le=100, description="0 is greedy.")
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 are off.")
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[str, float] = Field({}, description="From token id to -100 to 100.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[
        StopString | Annotated[list[StopString], Field(fail_fast=True)],
        expecting("a string or a list of strings, none of them empty"),
    ] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_biases(cls, biases: Any) -> Any:
        if not isinstance(biases, dict):
            return biases
        for token, bias in biases.items():
            if not (str(token).isdecimal() and len(str(token)) < 12):
                raise ValueError(f"the key {shown(token)} should be a token id")
            if not (isinstance(bias, int | float) and -100 <= bias <= 100):
                raise ValueError(f"the bias of {token} should be a number from -100 to 100")
        return {str(token): bias for token, bias in biases.items()}

    def build_request(
        self, *, logprobs: int | None = None, prompt_logprobs: int | None = None, **fields: Any
    ) -> Request:
        """A request with these sampling fields; `fields` are more of `Request`'s, and win."""
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0) if self.top_p else 1,  # the smallest nucleus is one token
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            min_tokens=self.min_tokens,
            seed=self.seed,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        shared: dict[str, Any] = {
            "max_tokens": self.max_tokens,
            "n": self.n,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
        }
        return Request(sampling=sampling, **(shared | fields))
