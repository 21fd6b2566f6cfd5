"""`tokenline adapters`: a running server's adapters, their versions and their traffic."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tokenline.cli.common import (
    DEFAULT_TIMEOUT,
    AdminKey,
    ApiKey,
    Endpoint,
    Timeout,
    connect,
    console,
    escape_controls,
    print_notice,
)
from tokenline.client.adapters import AdapterEntry, AdapterVersions
from tokenline.client.upload import ProgressCallback
from tokenline.client.url import DEFAULT_ENDPOINT

app = typer.Typer(help="List or change a running server's adapters.", no_args_is_help=True)

Activate = Annotated[bool, Option(help="Give the new version all traffic.")]
IfMatch = Annotated[
    str | None,
    Option(help="Fail unless the name still has this ETag, or this main version or digest."),
]


@app.command("list")
def list_adapters(
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    api_key: ApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show each adapter, and whether it is in memory."""
    with connect(endpoint, api_key, timeout) as client:
        _print_entries(client.list_adapters())


@app.command()
def push(
    name: str,
    folder: Annotated[Path, Argument(help="A folder that peft saved, on this machine.")],
    activate: Activate = True,
    if_match: IfMatch = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Upload a folder as the name's next version."""
    with connect(endpoint, admin_key, timeout) as client, _progress_bar() as progress:
        entry = client.push_adapter(
            name, folder, activate=activate, if_match=if_match, progress=progress
        )
    share = entry.traffic.get(entry.version or 0, 0)
    typer.echo(
        escape_controls(f"{name}@{entry.version} has {share:g}% of the traffic: {entry.digest}")
    )
    _warn_unless_persistent(entry.persistent)


@app.command()
def add(
    name: str,
    source: Annotated[
        str, Argument(help="A hub id, an object-store URL, or a folder that the server can read.")
    ],
    activate: Activate = True,
    if_match: IfMatch = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Have the server fetch the name's next version."""
    if source and Path(source).is_dir():
        source = str(Path(source).absolute())  # the server has another working folder
    with connect(endpoint, admin_key, timeout) as client:
        entry = client.add_adapter(name, source, activate=activate, if_match=if_match)
    _print_entries([entry])
    _warn_unless_persistent(entry.persistent)


@app.command()
def versions(
    name: str,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    api_key: ApiKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show a name's versions and their traffic."""
    with connect(endpoint, api_key, timeout) as client:
        _print_versions(client.adapter_versions(name))


@app.command()
def traffic(
    name: str,
    shares: Annotated[
        list[str],
        Argument(metavar="VERSION=PERCENT...", help="As in: 1=90 2=10", show_default=False),
    ],
    if_match: IfMatch = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Split a name's traffic between versions, or give all of it to one."""
    parsed = _parse_shares(shares)
    with connect(endpoint, admin_key, timeout) as client:
        history = client.set_adapter_traffic(name, parsed, if_match=if_match)
    _print_versions(history)
    _warn_unless_persistent(history.persistent)


@app.command()
def rollback(
    name: str,
    version: Annotated[
        int | None, Argument(min=1, help="By default, the one that had all traffic before.")
    ] = None,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Give all traffic back to an earlier version."""
    with connect(endpoint, admin_key, timeout) as client:
        history = client.rollback_adapter(name, version)
    _print_versions(history)
    _warn_unless_persistent(history.persistent)


@app.command()
def remove(
    name: str,
    endpoint: Endpoint = DEFAULT_ENDPOINT,
    admin_key: AdminKey = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Remove a name and its versions. Requests that are using it finish."""
    with connect(endpoint, admin_key, timeout) as client:
        client.remove_adapter(name)


def _parse_shares(texts: list[str]) -> dict[int, float]:
    shares: dict[int, float] = {}
    for text in texts:
        if not (match := re.fullmatch(r"([0-9]{1,18})=([0-9]{1,3}(?:\.[0-9]+)?)%?", text)):
            raise typer.BadParameter(f"{text!r} is not like 2=10")
        if (version := int(match[1])) in shares:
            raise typer.BadParameter(f"version {version} is named twice")
        shares[version] = float(match[2])
    return shares


@contextmanager
def _progress_bar() -> Iterator[ProgressCallback]:
    """Show an upload's progress on standard error. A pipe gets only its last state."""
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda sent, total: bar.update(task, completed=sent, total=total, visible=True)


def _warn_unless_persistent(is_persistent: bool) -> None:
    if not is_persistent:
        print_notice("the server has no TOKENLINE_ADAPTER_STORE, so this lasts only until it stops")


def _print_entries(entries: list[AdapterEntry]) -> None:
    from rich.table import Column, Table

    table = Table(Column("name", overflow="fold"), "rank", "loaded", "digest", "traffic", box=None)
    for entry in entries:
        table.add_row(
            entry.name,
            str(entry.rank or "-"),
            "yes" if entry.loaded else "no",
            (entry.digest or "-")[:12],
            " ".join(f"{number}={share:g}" for number, share in entry.traffic.items()) or "-",
        )
    console().print(table)
    for entry in entries:
        if entry.refusal:
            print_notice(f"the newest files of {entry.name!r} were refused: {entry.refusal}")


def _print_versions(history: AdapterVersions) -> None:
    from rich.table import Table

    table = Table("version", "traffic", "rank", "digest", "created", box=None)
    for entry in history.data:
        created = f"{entry.created:%Y-%m-%d %H:%M:%S} UTC"
        table.add_row(
            str(entry.version), f"{entry.traffic:g}%", str(entry.rank), entry.digest[:12], created
        )
    console().print(table)
