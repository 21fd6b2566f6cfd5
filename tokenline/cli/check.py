"""`tokenline check`: compare a runner's logprobs with those of transformers and peft."""

import enum
from typing import Annotated, Any

from typer import Argument, Option, echo

from tokenline.cli.common import escape_controls, fail
from tokenline.cli.flags import add_setting_flags, given_settings
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, TokenlineError
from tokenline.settings import Settings, read_settings

_RUNNER_SETTINGS = {
    "backend",
    "adapters",
    "adapter_cache_bytes",
    *RunnerConfig.__dataclass_fields__,
}


class Dtype(enum.StrEnum):
    """What transformers may compute in."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def check(
    model: Annotated[str | None, Argument(help="Hub id, folder or GGUF file.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]SOURCE", help="A folder or hub id; repeat for more."),
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the longest prompt.")] = 600,
    reference_dtype: Annotated[
        Dtype, Option(help="The dtype for transformers; 16 bits take half the memory.")
    ] = Dtype.float32,
    **flags: Any,
) -> None:
    """Compare the runner's logprobs with those of transformers and peft."""
    named_adapters = [
        source if "=" in source else f"{number}={source}"
        for number, source in enumerate(adapter or (), 1)
    ]
    try:
        settings = read_settings(**given_settings(flags | {"model": model}, named_adapters))
        from tokenline.check.run import run_check

        mismatches = run_check(
            settings, reference_dtype.value, prompt_tokens, lambda line: echo(escape_controls(line))
        )
    except (StartupError, TokenlineError) as error:
        fail(str(error))
    if mismatches:
        fail(f"the runner does not match transformers for {', '.join(mismatches)}")


add_setting_flags(check, without=Settings.model_fields.keys() - _RUNNER_SETTINGS)
