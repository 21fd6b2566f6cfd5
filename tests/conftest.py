"""Fixtures that many folders share. Each server is started once, on first use."""

import atexit
import functools
import gc
import os
import shutil
import ssl
import tempfile

import pytest

# Idle PyTorch threads in the test process would spin on the cores that a server needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each GGUF that a test opens would leave a folder in the user's cache.
if "HF_ASSETS_CACHE" not in os.environ:
    os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="tokenline-tests-")
    atexit.register(shutil.rmtree, os.environ["HF_ASSETS_CACHE"], ignore_errors=True)

from benchmarks.assets import AdapterSet
from tests.support import models
from tests.support.server import serve

ADMIN_KEY = "admin-secret"
QUICK = (
    "tests/api/",
    "tests/batch/",
    "tests/engine/",
    "tests/grammars/",
    "tests/hosting/",
    "tests/images/",
    "tests/text/",
    "tests/adapters/test_archive",
    "tests/adapters/test_registry",
    "tests/adapters/test_releases",
    "tests/runners/pytorch/test_runner",
    "tests/runners/pytorch/test_sampling",
    "tests/runners/pytorch/loop/test_caches",
    "tests/runners/pytorch/loop/test_overlap",
    "tests/runners/pytorch/loop/test_shares",
    "tests/runners/pytorch/loop/test_scheduler",
    "tests/test_docs",
    "tests/test_settings",
)
# These start servers of their own, which takes most of their time.
SLOW = (
    "tests/adapters/test_manual",
    "tests/service/test_operations",
    "tests/service/test_soak",
    "tests/service/test_startup",
    "tests/text/test_served",
)
# `make test` runs these in one process, and all others in a second, which has the shared server.
# The two halves take about the same time.
LIBRARY = ("tests/gguf/", "tests/grammars/", "tests/runners/", "tests/text/")


def pytest_ignore_collect(collection_path, config):
    """Importing the other files would take a third of the quick run."""
    if config.option.markexpr != "quick":
        return None
    path = collection_path.relative_to(config.rootpath).as_posix()
    return not any(path.startswith(quick) or quick.startswith(path) for quick in QUICK) or None


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        half = "library" if item.nodeid.startswith(LIBRARY) else "service"
        item.add_marker(pytest.mark.xdist_group(half))
        if item.get_closest_marker("slow"):
            continue
        if item.nodeid.startswith(QUICK) and "backend" not in item.fixturenames:
            item.add_marker(pytest.mark.quick)
        elif item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _certificates_read_once():
    """httpx reads them for each call, even to loopback, which is a quarter of the quick run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl, "create_default_context", functools.cache(ssl.create_default_context))
        yield


@pytest.fixture(scope="session", params=["pytorch", pytest.param("vllm", marks=pytest.mark.vllm)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def smol_adapters(tmp_path_factory):
    """Two SmolLM2 adapters, by name."""
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: models.save_adapter(models.hub_folder(), root / name, seed=seed, spread=0.01)
        for seed, name in enumerate(["first", "second"])
    }


@pytest.fixture(scope="session")
def server(backend, smol_adapters):
    """SmolLM2-135M-Instruct in float32, with both adapters, on each runner."""
    with serve(
        backend=backend,
        dtype="float32",
        max_model_len=2048,
        kv_cache_bytes="512MiB",
        max_lora_rank=8,  # vLLM on a CPU pays for the limit, whatever the adapters' rank
        adapters=",".join(f"{name}={folder}" for name, folder in smol_adapters.items()),
        admin_key=ADMIN_KEY,
    ) as running:
        yield running


@pytest.fixture(scope="session")
def _fake_server():
    from tests.support.fake import serve_fake

    with serve_fake(admin_key=ADMIN_KEY) as running:
        yield running


@pytest.fixture
def fake(_fake_server):
    """The API over a scripted runner: `fake.says("text")`, `fake.runner.script`, `fake.url`."""
    yield _fake_server
    _fake_server.runner.reset()


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "small"
    AdapterSet(1, rank=2, modules=("q_proj",)).write(models.hub_folder(), folder, seed=0)
    return folder
