"""What the commands share: the flags for calling a server, and safe printing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Option

from tokenline.client.url import base_url
from tokenline.errors import TokenlineError

if TYPE_CHECKING:
    from rich.console import Console

    from tokenline.client.http import Client

DEFAULT_TIMEOUT = 300.0
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def checked_endpoint(endpoint: str) -> str:
    """Return the server's base URL, or raise a usage error if it is malformed."""
    try:
        return base_url(endpoint)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _checked_key(key: str | None) -> str | None:
    key = key and key.strip()
    if key and not (key.isascii() and key.isprintable()):
        raise typer.BadParameter("a key is printable ASCII")
    return key


Endpoint = Annotated[
    str, Option(envvar="TOKENLINE_ENDPOINT", help="The server's URL.", callback=checked_endpoint)
]
Timeout = Annotated[float, Option(min=0.001, max=1e6, help="Seconds of silence to wait out.")]
ApiKey = Annotated[
    str | None, Option(envvar=["TOKENLINE_API_KEY", "TOKENLINE_ADMIN_KEY"], callback=_checked_key)
]
# For a server that may be someone else's, and must never get the admin key.
PlainApiKey = Annotated[str | None, Option(envvar="TOKENLINE_API_KEY", callback=_checked_key)]
AdminKey = Annotated[
    str | None,
    Option(
        "--admin-key",
        "--api-key",
        envvar=["TOKENLINE_ADMIN_KEY", "TOKENLINE_API_KEY"],
        help="The admin key, or the key of a tenant that may push.",
        callback=_checked_key,
    ),
]


@contextmanager
def connect(endpoint: str, key: str | None, timeout: float) -> Iterator["Client"]:
    """Open a client. A request that fails inside the block ends the command with one line."""
    from tokenline.client.http import Client

    try:
        with Client(endpoint, api_key=key, timeout=timeout) as client:
            yield client
    except TokenlineError as error:
        fail(error.message)


def print_notice(message: str) -> None:
    """Print one line on standard error."""
    typer.echo(f"tokenline: {escape_controls(' '.join(message.splitlines()))}", err=True)


def fail(message: str) -> NoReturn:
    """Print one line on standard error, and exit with code 1."""
    print_notice(message)
    raise typer.Exit(1)


def escape_controls(text: str) -> str:
    """Spell out control characters, so that a server's text cannot command the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def console() -> "Console":
    """A console for tables. It reads no markup, because their names come from the server."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)
