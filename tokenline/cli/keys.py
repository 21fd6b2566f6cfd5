"""`tokenline keys`: make a tenant and its key."""

import json
import re
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenline.cli.common import fail, print_notice
from tokenline.errors import shown

app = typer.Typer(help="Make keys for tenants.", no_args_is_help=True)


@app.command()
def new(
    name: Annotated[str, Argument(help="The tenant's name.")],
    adapters: Annotated[
        list[str] | None, Option(help="Glob patterns of the adapters it may use, split by commas.")
    ] = None,
    may_push: Annotated[bool, Option("--may-push", help="Let it push its own adapters.")] = False,
    may_push_templates: Annotated[
        bool, Option("--may-push-templates", help="Let those bring their own chat templates.")
    ] = False,
    weight: Annotated[float | None, Option(help="Its share of a busy service; 1 if unset.")] = None,
    max_sequences: Annotated[int | None, Option(help="Running and waiting at once.")] = None,
    tokens_per_minute: Annotated[int | None, Option(help="Prompt and output tokens.")] = None,
    keys_file: Annotated[
        Path | None, Option(envvar="TOKENLINE_KEYS_FILE", help="Add the tenant to this file.")
    ] = None,
) -> None:
    """Print a new key. The tenant's table is added to the keys file, or else printed after it."""
    from tokenline import keys

    if not re.fullmatch(keys.TENANT_NAME, name):
        fail(f"a tenant's name must be {keys.NAME_RULE}, not {shown(name)}")
    key = f"tl-{secrets.token_hex(24)}"
    patterns = [part.strip() for item in adapters or () for part in item.split(",")]
    fields = {
        "key_sha256": keys.key_digest(key.encode()),
        "adapters": [pattern for pattern in patterns if pattern],
        "may_push": may_push or None,
        "may_push_templates": may_push_templates or None,
        "weight": weight,
        "max_sequences": max_sequences,
        "tokens_per_minute": tokens_per_minute,
    }
    table = _toml_table(name, fields)
    try:
        keys.parse_tenants(table)
    except keys.KeysFileError as error:
        fail(str(error))
    if keys_file is None:
        typer.echo(f"{key}\n\n{table}", nl=False)
        print_notice("give the key to the tenant, and add the table to TOKENLINE_KEYS_FILE")
        return
    try:
        _append_table(keys_file, name, table)
    except (keys.KeysFileError, OSError) as error:
        fail(f"{shown(str(keys_file), 200)} is unchanged: {error}")
    typer.echo(key)
    print_notice(f"added {name}; the file holds only the key's digest, so keep the key now")


def _toml_table(name: str, fields: dict[str, Any]) -> str:
    """Write a tenant's table. Values of these types are spelled alike in JSON and in TOML."""
    header = f"[tenants.{json.dumps(name) if '.' in name else name}]\n"
    values = {field: value for field, value in fields.items() if value is not None}
    return header + "".join(
        f"{field} = {json.dumps(value, ensure_ascii=False)}\n" for field, value in values.items()
    )


def _append_table(path: Path, name: str, table: str) -> None:
    """Add a table at the file's end, which keeps its comments, owner and permissions."""
    from tokenline import keys

    content = path.read_bytes() if path.exists() else b""
    if not json.detect_encoding(content).startswith("utf-8"):
        raise keys.KeysFileError("save it as UTF-8 first")
    text = keys.decode(content)
    if name in keys.parse_tenants(text):
        raise keys.KeysFileError(f"it already has a tenant named {name}")
    lead_in = "\n" if text.endswith("\n") else "\n\n" if text else f"version = {keys.VERSION}\n\n"
    addition = (lead_in + table).replace("\n", "\r\n" if "\r\n" in text else "\n")
    keys.parse_tenants(text + addition)
    with path.open("ab") as file:
        file.write(addition.encode())
