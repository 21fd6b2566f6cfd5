"""The sampling that a model's `generation_config.json` asks for, where a request does not say."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenline.contract import Sampling
from tokenline.errors import StartupError, first_line, shown
from tokenline.request import Request

# A request's fields have the same ranges.
Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_FILE = "generation_config.json"
logger = logging.getLogger("tokenline")


class GenerationDefaults(BaseModel):
    """A model's default sampling. It has the keys that vLLM reads, so not `do_sample`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: int | None = Field(default=None, ge=1)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the file. A bad value only gets a warning, as the operator seldom owns the file."""
        config = _read_object(folder / _FILE)
        try:
            defaults = cls.model_validate(config)
        except ValidationError as error:
            for problem in error.errors():
                key = str(problem["loc"][0])
                value, reason = shown(config.pop(key)), problem["msg"].removeprefix("Input ")
                logger.warning("%s: %s is %s, but %s. It is not used.", _FILE, key, value, reason)
            defaults = cls.model_validate(config)
        if found := defaults.model_dump(exclude_none=True):
            logger.info("Defaults from %s: %s (TOKENLINE_GENERATION_CONFIG)", _FILE, found)
        return defaults

    def sampling_for(self, request: Request) -> Sampling:
        values = self.model_dump(include=set(request.unset_sampling), exclude_none=True)
        if values.get("top_k") == -1:
            values["top_k"] = 0
        if values.get("top_p") == 0:
            values["top_p"] = 1e-9  # the smallest nucleus is one token
        return replace(request.sampling, **values)


SAMPLING_KEYS = frozenset(GenerationDefaults.model_fields) - {"max_new_tokens"}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {first_line(error)}") from None
    if not isinstance(config, dict):
        raise StartupError(f"{path} is not a JSON object")
    return config
