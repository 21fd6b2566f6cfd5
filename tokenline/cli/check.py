"""`tokenline check`: takes the settings that concern a runner as `serve` does, and compares."""

import enum
import inspect
from typing import Annotated, Any

from typer import Argument, Option, echo

from tokenline.cli.common import fail, harmless
from tokenline.cli.serve import serve
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError, TokenlineError
from tokenline.settings import read_settings

_SETTINGS = {"backend", "adapters", "adapter_cache_bytes", *RunnerConfig.__dataclass_fields__}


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
    **settings: Any,
) -> None:
    """Compare the runner's logprobs with those of transformers and peft."""
    settings["model"] = model
    if adapter:
        named = (each if "=" in each else f"{i}={each}" for i, each in enumerate(adapter, 1))
        settings["adapters"] = ",".join(filter(None, [settings["adapters"], *named]))
    try:
        chosen = read_settings(**{k: v for k, v in settings.items() if v not in (None, "")})
        from tokenline.check.run import run_check

        mismatches = run_check(
            chosen, reference_dtype.value, prompt_tokens, lambda line: echo(harmless(line))
        )
    except (StartupError, TokenlineError) as error:
        fail(str(error))
    if mismatches:
        fail(f"the runner does not match transformers for {', '.join(mismatches)}")


*_own, _ = inspect.signature(check).parameters.values()
_flags = [
    flag
    for flag in inspect.signature(serve).parameters.values()
    if flag.name in _SETTINGS - {"model"}
]
check.__signature__ = inspect.Signature([*_own, *_flags])  # type: ignore[attr-defined]
check.__annotations__ |= {flag.name: flag.annotation for flag in _flags}
