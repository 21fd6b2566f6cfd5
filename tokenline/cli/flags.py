"""A flag for each setting. Values stay text, so that flags and variables are parsed alike."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from typer import Option

from tokenline.settings import Settings

Adapters = Annotated[
    list[str] | None, Option(metavar="NAME=SOURCE", help="A folder or hub id; repeat for more.")
]


def setting_help(name: str) -> str:
    field = Settings.model_fields[name]
    default = f"  [default: {field.default}]" if field.default else ""
    return f"{field.description}{default}"


def given_settings(flags: Mapping[str, Any], adapters: list[str] | None) -> dict[str, Any]:
    """The settings that a command line gives, with each `--adapter` added to `--adapters`."""
    all_adapters = ",".join(filter(None, [flags["adapters"], *(adapters or ())]))
    values = {**flags, "adapters": all_adapters}
    return {name: value for name, value in values.items() if value not in (None, "")}


def add_setting_flags(
    command: Callable[..., Any], hidden: Collection[str] = (), without: Collection[str] = ()
) -> None:
    """Replace a command's last parameter, `**flags`, with a flag for each setting.

    Settings that are in `without`, or that the command has as parameters, get none. Those in
    `hidden` are accepted, and left out of the help.
    """
    *own, _ = inspect.signature(command).parameters.values()
    skipped = {*without, *(parameter.name for parameter in own)}
    flags = [_flag(name, name in hidden) for name in Settings.model_fields if name not in skipped]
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
