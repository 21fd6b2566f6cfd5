"""`tokenline serve`: flags become environment variables, and the process becomes `bentoml serve`.

The flags are made from `Settings`, and their values are passed on as text, so a flag and its
variable are read by the same code.
"""

import inspect
import os
import sys
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Argument, Option

from tokenline.settings import PREFIX, Settings


def _help(field: FieldInfo) -> str:
    return (
        f"{field.description}  [default: {field.default}]"
        if field.default
        else f"{field.description}"
    )


def serve(
    model: Annotated[str | None, Argument(help=_help(Settings.model_fields["model"]))] = None,
    host: Annotated[str, Option(help="0.0.0.0 listens on every interface.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 3000,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE", help="A folder or hub id; repeat for more.")
    ] = None,
    **settings: Any,
) -> None:
    """Serve a model. A setting's flag wins over its TOKENLINE_* variable."""
    settings["model"] = model
    if adapter:
        settings["adapters"] = ",".join(filter(None, [settings["adapters"], *adapter]))
    variables = {PREFIX + name.upper(): str(v) for name, v in settings.items() if v is not None}
    # Settings ignore letter case, so another spelling of a variable could win over the flag.
    inherited = {name: value for name, value in os.environ.items() if name.upper() not in variables}
    environment = {"BENTOML_DO_NOT_TRACK": "true"} | inherited | variables
    command = [sys.executable, "-m", "bentoml", "serve", "tokenline.cli.entry:Tokenline"]
    os.execve(sys.executable, [*command, "--host", host, "--port", str(port)], environment)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    is_switch = field.annotation is bool
    option = Option(help=_help(field), metavar=None if is_switch else "VALUE")
    annotation = (bool if is_switch else str) | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[annotation, option]
    )


*_own, _ = inspect.signature(serve).parameters.values()
_flags = [_flag(name, field) for name, field in Settings.model_fields.items() if name != "model"]
serve.__signature__ = inspect.Signature([*_own, *_flags])  # type: ignore[attr-defined]
serve.__annotations__ |= {flag.name: flag.annotation for flag in _flags}
