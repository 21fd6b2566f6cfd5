"""`tokenline adapters list|add|remove`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenline.cli.common import (
    DEFAULT_TIMEOUT,
    AdminKey,
    ApiKey,
    Endpoint,
    Timeout,
    connect,
    console,
)
from tokenline.client.shapes import AdapterEntry
from tokenline.client.url import DEFAULT_ENDPOINT

app = typer.Typer(help="List or change a running server's adapters.", no_args_is_help=True)


@app.command("list")
def list_adapters(
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    api_key: ApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show each adapter, and whether it is in memory."""
    with connect(endpoint, api_key, timeout) as client:
        _print(client.list_adapters())


@app.command()
def add(
    name: str,
    source: Annotated[str, typer.Argument(help="A hub id, or a folder that the server can read.")],
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Load an adapter, or replace the one that has this name."""
    if source and Path(source).is_dir():
        source = str(Path(source).absolute())  # the server has another working folder
    with connect(endpoint, admin_key, timeout) as client:
        _print([client.add_adapter(name, source)])


@app.command()
def remove(
    name: str,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Stop serving an adapter. Requests that are using it finish."""
    with connect(endpoint, admin_key, timeout) as client:
        client.remove_adapter(name)


def _print(entries: list[AdapterEntry]) -> None:
    from rich.table import Column, Table

    table = Table(Column("name", overflow="fold"), "rank", "loaded", "digest", box=None)
    for entry in entries:
        loaded = "yes" if entry.loaded else "no"
        table.add_row(entry.name, str(entry.rank or "-"), loaded, (entry.digest or "-")[:12])
    console().print(table)
