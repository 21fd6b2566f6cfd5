"""A flag for each setting. Values stay text, so a flag and its variable are read by one code."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Option

from tokenline.settings import Settings


def setting_help(name: str) -> str:
    field = Settings.model_fields[name]
    return (
        f"{field.description}  [default: {field.default}]"
        if field.default
        else f"{field.description}"
    )


def add_setting_flags(command: Callable[..., Any], hidden: Collection[str] = ()) -> None:
    """Put them in place of the command's `**settings`, but for those that it names itself."""
    *own, _ = inspect.signature(command).parameters.values()
    taken = {parameter.name for parameter in own}
    flags = [_flag(name, name in hidden) for name in Settings.model_fields if name not in taken]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ |= {flag.name: flag.annotation for flag in flags}


def _flag(name: str, is_hidden: bool) -> inspect.Parameter:
    is_switch = Settings.model_fields[name].annotation is bool
    metavar = None if is_switch else "VALUE"
    option = Option(help=setting_help(name), metavar=metavar, hidden=is_hidden)
    annotation = (bool if is_switch else str) | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[annotation, option]
    )
