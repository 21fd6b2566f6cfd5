"""The fields that dialects share, checked for type and range, and their way into a `Request`."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from tokenline.api.body import Body, expecting
from tokenline.contract import Sampling
from tokenline.engine.defaults import (
    SAMPLING_KEYS,
    Penalty,
    Probability,
    RepetitionPenalty,
    Temperature,
    TopK,
)
from tokenline.errors import BadRequestError, shown
from tokenline.request import Request

MAX_BIASES = 1 << 18  # as many as the largest vocabularies have tokens
_FROM_MODEL = "The model's generation_config.json may give another default."

TokenIds = Annotated[list[int], Field(fail_fast=True)]
StopString = Annotated[str, Field(min_length=1)]
PromptField = Annotated[str | TokenIds, expecting("a string or a list of token ids")]


class CallerFields(Body):
    """What a caller says about who a request is for."""

    user: str | None = Field(
        None, description="The end user, who stays on one version when traffic is split."
    )
    cache_salt: str | None = Field(
        None, min_length=1, description="Requests with different salts share no cached prefix."
    )


class SamplingFields(CallerFields):
    """How to pick tokens and when to stop, in every dialect that generates."""

    max_tokens: int | None = Field(
        None, ge=0, description=f"Default: the rest of the context. {_FROM_MODEL}"
    )
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, lt=2**31)
    temperature: Temperature = Field(1.0, description=f"0 is greedy. {_FROM_MODEL}")
    top_p: Probability = Field(1.0, description=_FROM_MODEL)
    top_k: TopK = Field(0, description=f"0 and -1 are off. {_FROM_MODEL}")
    min_p: Probability = Field(0.0, description=_FROM_MODEL)
    repetition_penalty: RepetitionPenalty = Field(1.0, description=_FROM_MODEL)
    presence_penalty: Penalty = Field(0.0, description=_FROM_MODEL)
    frequency_penalty: Penalty = Field(0.0, description=_FROM_MODEL)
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
        if len(biases) > MAX_BIASES:
            message = f"the size of logit_bias is {len(biases)}, over the limit of {MAX_BIASES}"
            raise BadRequestError(message, param="logit_bias", code="limit_exceeded")
        for token, bias in biases.items():
            if not (str(token).isdecimal() and len(str(token)) < 12):
                raise ValueError(f"the key {shown(token)} should be a token id")
            if not (type(bias) in (int, float) and -100 <= bias <= 100):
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
        given = self.model_fields_set | (set() if self.top_p else {"top_k"})
        shared: dict[str, Any] = {
            "unset_sampling": SAMPLING_KEYS - given,
            "max_tokens": self.max_tokens,
            "user": self.user,
            "cache_salt": self.cache_salt,
            "n": self.n,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
        }
        return Request(sampling=sampling, **(shared | fields))
