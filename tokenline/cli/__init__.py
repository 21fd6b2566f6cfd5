"""The `tokenline` command. Each subcommand imports its slow dependencies only when it runs."""

import io
import sys
import tomllib
from typing import Annotated

import typer

from tokenline.cli import adapters, batch, bench, build, chat, check, keys, serve
from tokenline.layout import PROJECT

app = typer.Typer(
    help="Serve a language model and its LoRA adapters as an exact, fast stream.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help is slow to import, and cuts long flags short
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = serve.serve, build.build, chat.query, chat.chat, batch.batch, bench.bench, check.check
for command in _COMMANDS:
    app.command()(command)
app.add_typer(adapters.app, name="adapters")
app.add_typer(keys.app, name="keys")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
        typer.echo(f"tokenline {project['version']}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="tokenline")
