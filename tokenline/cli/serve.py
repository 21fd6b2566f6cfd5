"""`tokenline serve`: flags become variables, and the process becomes `bentoml serve`."""

import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tokenline.cli.common import fail
from tokenline.cli.flags import Adapters, add_setting_flags, given_settings, setting_help
from tokenline.errors import shown
from tokenline.layout import IMPORT_FOLDER
from tokenline.settings import PREFIX

WORKING_FOLDER = "_TOKENLINE_WORKING_FOLDER"
# Paths that a worker reads before `entry.py` has taken it back to the working folder.
_EARLY_PATHS = ("BENTOML_HOME", "BENTOML_CONFIG", "PYTHONPATH")


def serve(
    model: Annotated[str | None, Argument(help=setting_help("model"))] = None,
    host: Annotated[str, Option(help="0.0.0.0 listens on every interface.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 3000,
    adapter: Adapters = None,
    **settings: Any,
) -> None:
    """Serve a model. A setting's flag wins over its TOKENLINE_* variable."""
    host = "127.0.0.1" if host == "localhost" else host
    _check_address(host, port)
    # An empty flag is passed on too, so that it can take back a variable.
    settings |= given_settings(settings, adapter) | {"model": model}
    variables = {PREFIX + name.upper(): str(v) for name, v in settings.items() if v is not None}
    # Settings ignore letter case, so another spelling of a variable could win over the flag.
    inherited = {name: value for name, value in os.environ.items() if name.upper() not in variables}
    environment = {"BENTOML_DO_NOT_TRACK": "true"} | inherited | variables
    command = [sys.executable, "-m", "bentoml", "serve", "tokenline.cli.entry:Tokenline"]
    command += ["--working-dir", str(IMPORT_FOLDER), "--host", host, "--port", str(port)]
    os.execve(sys.executable, command, environment | _import_variables())


def _check_address(host: str, port: int) -> None:
    """Fail now if the address cannot be used. BentoML would download first, and then crash."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    except ValueError:
        fail(f"--host {shown(host)} is not an IP address")
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the server does
            probe.bind((host, port))
    except OSError as error:
        fail(f"cannot listen on --host {host} --port {port}: {error.strerror}")


def _import_variables() -> dict[str, str]:
    """Keep the working folder off the import path, where Python and BentoML would each put it."""
    variables = {"PYTHONSAFEPATH": "1", WORKING_FOLDER: str(Path.cwd())}
    for name in _EARLY_PATHS:
        if value := os.environ.get(name):
            paths = (Path(path).expanduser().absolute() for path in value.split(os.pathsep))
            variables[name] = os.pathsep.join(map(str, paths))
    return variables


add_setting_flags(serve)
