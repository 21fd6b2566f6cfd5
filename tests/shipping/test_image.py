"""The real CPU image, built and run with buildah, which needs no engine and no image registry.

The base stands in for Python's slim image: Debian's Python, trusting what this machine trusts.
"""

import contextlib
import functools
import http.server
import json
import os
import re
import shutil
import ssl
import threading
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest

from tests.shipping.support import (
    BENTOML,
    ENDLESS,
    TOKENLINE,
    WHEEL_FOLDERS,
    attempt,
    require,
    run,
    started,
    worker_of,
)
from tests.support.server import free_port
from tests.support.wire import assert_whole, parse_lines

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]
BASE = "localhost/tokenline-test-base"  # kept between runs
IMAGE = "localhost/tokenline-test"
TRUSTED = "/etc/trusted.pem"


def make_base(root):
    for marker in root.glob("usr/lib/python3*/EXTERNALLY-MANAGED"):
        marker.unlink()  # BentoML installs uv with pip
    shutil.rmtree(root / "var/cache/apt/archives")
    shutil.copy(ssl.get_default_verify_paths().cafile, root / TRUSTED[1:])
    draft = run("buildah", "from", "scratch")
    run("buildah", "add", draft, root, "/")
    variables = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"SSL_CERT_FILE={TRUSTED}"]
    variables.append(f"PIP_CERT={TRUSTED}")
    run("buildah", "config", *(f"--env={variable}" for variable in variables), draft)
    run("buildah", "commit", "--rm", draft, BASE)


@contextlib.contextmanager
def torch_options():
    """Where pip is given a CPU build of PyTorch as a file, the image gets that one."""
    wheels = [wheel for folder in WHEEL_FOLDERS for wheel in Path(folder).glob("torch-*+cpu-*.whl")]
    if not wheels:
        yield []
        return
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=wheels[0].parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield ["--torch-wheel", f"http://127.0.0.1:{files.server_port}/{quote(wheels[0].name)}"]
        files.shutdown()


@pytest.fixture(scope="module")
def container(voiced, tmp_path_factory):
    require("buildah", "debootstrap")
    assert os.geteuid() == 0, "debootstrap needs root"
    scratch = tmp_path_factory.mktemp("image")
    if attempt("buildah", "inspect", "--type=image", BASE).returncode:
        packages = "--include=python3,python3-pip,ca-certificates"
        run("debootstrap", "--variant=minbase", packages, "bookworm", scratch / "root")
        make_base(scratch / "root")
    env = {"BENTOML_HOME": str(scratch / "bentoml")}
    with torch_options() as options:
        tag = run(*TOKENLINE, "build", *voiced.arguments, "--base-image", BASE, *options, env=env)
        backend = ["--backend", "buildah", "--opt", "pull-never", "--opt", "isolation=chroot"]
        run(*BENTOML, "containerize", tag, "--image-tag", IMAGE, *backend, env=env)
    name = run("buildah", "from", "--pull-never", IMAGE)
    yield name
    run("buildah", "rm", name)
    run("buildah", "rmi", IMAGE)


def inside(container, *command, **settings):
    variables = [f"--env={name}={value}" for name, value in settings.items()]
    return ["buildah", "run", "--isolation=chroot", *variables, container, "--", *command]


def launched(container, **settings):
    """The image's own entry point, as its own user."""
    config = json.loads(run("buildah", "inspect", container))["OCIv1"]["config"]
    port = free_port()
    settings |= {"BENTOML_HOST": "127.0.0.1", "BENTOML_PORT": port}
    return started(*inside(container, *config["Entrypoint"], **settings), port=port)


def test_it_has_no_cuda_libraries(container, capsys):
    libraries = run(*inside(container, "find", "/app", "-name", "lib*.so*", "-printf", "%f "))
    assert "libtorch_cpu.so" in libraries
    assert not re.findall(r"\S*(?:cuda|cublas|cudnn|nccl|triton)\S*", libraries)
    size = run("buildah", "images", "--format", "{{.Size}}", IMAGE)
    with capsys.disabled():
        print(f"\nThe image takes {size}.")


def test_it_streams_an_adapters_reply_as_a_plain_user_and_drains(container, voiced):
    with launched(container, TOKENLINE_SERVED_MODEL_NAME="boxed") as server:
        server.wait_until_ready()
        assert voiced.assert_served_by(server)[0]["model"] == "boxed"
        worker = worker_of(server)
        assert worker.uids().effective != 0
        body = ENDLESS | {"max_tokens": 2000}
        with httpx.stream("POST", f"{server.url}/v1/stream", json=body, timeout=300) as reply:
            worker.parent().terminate()
            events = parse_lines(reply.iter_bytes())
        assert server.process.wait(120) == 0
    assert_whole(events)
    assert events[-1]["usage"]["completion_tokens"] == 2000
    assert run(*inside(container, "sh", "-c", "ls ~/.cache/tokenline-kernels"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TOKENLINE_MAX_NUM_SEQS", "many", "TOKENLINE_MAX_NUM_SEQS='many'"),
        ("TOKENLINE_MODEL", "/absent", "'/absent' is not a folder"),
        ("TOKENLINE_ADAPTERS", "odd=/tmp", "adapter_config.json"),
    ],
)
def test_a_bad_start_leaves_one_line_and_a_failure(container, name, value, cause):
    with launched(container, **{name: value}) as server:
        assert server.process.wait(300) != 0
        log = server.log
    [line] = [line for line in log.splitlines() if line.startswith("tokenline ")]
    assert cause in line
    assert "Traceback" not in log


def test_it_ends_when_its_worker_dies(container):
    with launched(container) as server:
        server.wait_until_ready()
        worker_of(server).kill()
        assert server.process.wait(120) != 0
