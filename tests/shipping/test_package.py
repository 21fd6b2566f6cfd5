"""The wheel, the sdist and a git URL, each in a fresh environment outside the checkout."""

import ctypes
import fcntl
import shutil
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

from tests.shipping.support import UV, WHEEL_FOLDERS, files_in, run, serving

pytestmark = pytest.mark.shipping
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def install(source, venv):
    """With the PyTorch that the tests have, or it might be gigabytes of CUDA."""
    torch = [f"--find-links={folder}" for folder in WHEEL_FOLDERS]
    if not torch and version("torch").endswith("+cpu"):
        torch = ["--torch-backend=cpu"]
    run(*UV, "venv", "--python", sys.executable, venv)
    run(*UV, "pip", "install", "--python", venv, *torch, f"torch=={version('torch')}", source)
    return venv


def installed(venv):
    [package] = venv.glob("lib/*/site-packages/tokenline")
    return package


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, clone)
    return folder


@pytest.fixture(scope="module")
def venv(dist, tmp_path_factory):
    [wheel] = dist.glob("*.whl")
    return install(wheel, tmp_path_factory.mktemp("wheel"))


def without_network(function):
    """Call it in a thread that sees loopback alone, as do the processes that it starts.

    That takes root on Linux. Elsewhere, the hub's client is only told that it is offline.
    """

    def isolated():
        if sys.platform != "linux" or ctypes.CDLL(None).unshare(CLONE_NEWNET):
            return function({"HF_HUB_OFFLINE": "1"})
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        return function({})

    with ThreadPoolExecutor(1) as thread:
        thread.submit(isolated).result()


def test_the_wheel_holds_one_typed_package_with_all_its_files(venv, clone):
    [wheel] = distributions(name="tokenline", path=[str(installed(venv).parent)])
    tops = {file.parts[0] for file in wheel.files} - {".."}  # the command
    assert tops == {"tokenline", f"tokenline-{wheel.version}.dist-info"}
    assert {"py.typed", *files_in(clone / "tokenline")} <= files_in(installed(venv)).keys()


def test_the_wheel_serves_an_adapter(venv, voiced, tmp_path):
    with serving(venv / "bin/tokenline", "serve", *voiced.arguments, cwd=tmp_path) as server:
        voiced.assert_served_by(server)


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_other_sources_install_what_the_wheel_does(kind, venv, dist, clone, tmp_path):
    source = next(dist.glob("*.tar.gz")) if kind == "sdist" else f"git+{clone.as_uri()}"
    other = install(source, tmp_path / "venv")
    assert files_in(installed(other)) == files_in(installed(venv))
    assert "serve" in run(other / "bin/tokenline", "--help", cwd=tmp_path)


def test_a_bento_from_the_wheel_starts_with_no_network(venv, voiced, home, tmp_path):
    work = tmp_path / "work"
    shutil.copytree(voiced.model.parent, work)
    build = [venv / "bin/tokenline", "build", "tiny", "--adapter", "voice=voice", "--backend", "pt"]
    tag = run(*build, env=home, cwd=work)
    shutil.rmtree(work)
    [source] = Path(home["BENTOML_HOME"]).glob("bentos/tokenline/*/src")
    assert {"service.py", "runners", "adapters"} <= {path.name for path in source.iterdir()}

    def check(offline):
        env = home | offline | {"HF_HOME": str(tmp_path / "empty")}
        with serving(venv / "bin/bentoml", "serve", tag, env=env, cwd=tmp_path) as server:
            assert voiced.assert_served_by(server)[0]["model"] == "tiny"

    without_network(check)
