"""The commands of docs/releases.md, on real adapters and each runner."""

import re
import shlex
import subprocess

import pytest
from typer.testing import CliRunner

from tests.conftest import ADMIN_KEY
from tests.support.adapters import read_adapter
from tests.support.manual import blocks
from tokenline import Client
from tokenline.cli import app


@pytest.fixture
def admin(server, smol_adapters, tmp_path, monkeypatch):
    """In a working folder that has the manual's two adapters."""
    (tmp_path / "examples/adapters").mkdir(parents=True)
    for name, folder in zip(("butler", "pirate"), smol_adapters.values(), strict=True):
        (tmp_path / "examples/adapters" / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENLINE_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setenv("TOKENLINE_ENDPOINT", server.url)
    with Client(server.url, api_key=ADMIN_KEY) as client:
        yield client
        for name in {"support", "sales"} & {entry.name for entry in client.list_adapters()}:
            client.remove_adapter(name)


def test_the_walk_ends_on_the_first_version(server, admin, smol_adapters):
    def run(command):
        if not command.startswith("tokenline"):
            command = command.replace("127.0.0.1:3000", server.url)
            return subprocess.check_output(command, shell=True, text=True)
        arguments = shlex.split(command)[1:]
        result = CliRunner().invoke(app, arguments + ["--temperature=0"] * ("query" in arguments))
        assert result.exit_code == 0, result.output
        return result.output

    # The first block starts a server; tests/shipping/test_store.py starts some in that way.
    _, *steps = blocks("docs/releases.md", "sh")
    commands = "".join(steps).replace("\\\n", "").splitlines()
    pushed, first, staged, second, split, reply, *_, versions, uploaded, _ = map(run, commands)

    old, new = (read_adapter(folder).digest for folder in smol_adapters.values())
    assert f"support@1 has 100% of the traffic: {old}" in pushed and "only until it stops" in pushed
    assert f"support@2 has 0% of the traffic: {new}" in staged
    for name, answer in zip(smol_adapters, (first, second), strict=True):
        assert answer == run(commands[1].replace("support", name))
    assert re.findall(r"\d+%", split) == ["90%", "10%"]
    assert re.search(f"x-adapter-digest: ({old}|{new})", reply, re.IGNORECASE)
    assert re.findall(r"\d+%", versions) == ["100%", "0%"]
    assert old in uploaded
    assert "traffic adapter='support' traffic=1:90,2:10 by='admin-key'" in server.log


def test_the_python_example_runs(server, admin, capsys):
    [code] = [block for block in blocks("docs/python.md", "python") if "push_adapter" in block]
    exec(code.replace("Client(", f"Client({server.url!r}, "), {})
    assert re.fullmatch(r"\d+ [0-9a-f]{64}\n", capsys.readouterr().out)
