"""`bentoml build` and `tokenline build` in a checkout."""

import shutil
from pathlib import Path

import httpx
import pytest

from tests.shipping.support import (
    BENTOML,
    TOKENLINE,
    attempt,
    files_in,
    run,
    serving,
    worker_of,
)
from tokenline.hosting import bento
from tokenline.settings import read_settings

pytestmark = pytest.mark.shipping


@pytest.fixture(scope="module")
def built(clone, tmp_path_factory):
    """The environment of a store that holds a plain bento."""
    env = {"BENTOML_HOME": str(tmp_path_factory.mktemp("store"))}
    run(*BENTOML, "build", cwd=clone, env=env)
    return env


def test_a_bento_holds_the_source_and_nothing_else(built, clone):
    [source] = Path(built["BENTOML_HOME"]).glob("bentos/tokenline/*/src")
    packages = ("tokenline/", "runners/", "adapters/")
    expected = {name for name in files_in(clone) if name.startswith(packages)}
    expected |= {"README.md", "bentofile.yaml", "pyproject.toml", "service.py"}
    assert files_in(source).keys() == expected


def test_it_serves_by_tag_and_as_in_a_container_ends_with_its_worker(built, voiced, tmp_path):
    env = built | voiced.settings | {"BENTOML_CONTAINERIZED": "true"}
    # Its own source must run, and not the installed one, which may be of another version.
    [worker] = Path(built["BENTOML_HOME"]).glob("bentos/*/*/src/tokenline/hosting/worker.py")
    worker.write_text(worker.read_text().replace("The playground", "The bento's playground"))
    with serving(*BENTOML, "serve", "tokenline:latest", env=env, cwd=tmp_path) as server:
        voiced.assert_served_by(server)
        assert "The bento's playground" in server.log
        assert httpx.get(f"{server.url}/chat/vendor/markdown-it.esm.min.mjs").status_code == 200
        worker_of(server).kill()
        assert server.process.wait(120) != 0
        assert "No active process found for watcher" in server.log


def test_a_model_is_stored_once_and_without_what_training_left(voiced, home, tmp_path):
    model = shutil.copytree(voiced.model, tmp_path / "My Model (v2)")
    for name in ("optimizer.pt", "pytorch_model.bin", ".env"):
        (model / name).write_text("left over")
    for _ in range(2):
        run(*TOKENLINE, "build", model, env=home)
    [config] = Path(home["BENTOML_HOME"]).glob("models/*/*/config.json")
    assert files_in(config.parent).keys() == {*files_in(voiced.model), "model.yaml"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--adapter", "voice"], "is not name=source"),
        (["--adapter", "odd=."], "adapter 'odd': its folder has no adapter_config.json"),
        (["--backend", "tpu"], "'tpu'"),
        (["--name", "two words"], "--name 'two words'"),
        (["--max-num-seqs", "many"], "TOKENLINE_MAX_NUM_SEQS='many'"),
        (["--api-key", "hunter2"], "--api-key is never built into a bento"),
        (["--keys-file", "keys.toml"], "set TOKENLINE_KEYS_FILE where it runs"),
        (["--adapter-store", "s3://me:hunter2@bucket/a"], "a password in --adapter-store"),
        (["--vllm-args", '{"hf-token": "hunter2"}'], "hf_token in --vllm-args"),
        (["--package", "a @ https://hunter2@example.com/a.whl"], "a password in --package"),
        (["--package", "a\n--index-url b"], "is not like name"),
        (["--draft-model", "./absent"], "TOKENLINE_DRAFT_MODEL='./absent'"),
        (["--backend", "vllm", "--quantization", "INT4"], "cannot serve --quantization int4"),
    ],
)
def test_a_bad_build_leaves_one_line_and_stores_nothing(voiced, home, tmp_path, options, cause):
    done = attempt(*TOKENLINE, "build", voiced.model, *options, env=home, cwd=tmp_path)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert cause in line
    assert "hunter2" not in line
    assert not [*Path(home["BENTOML_HOME"]).glob("models/*")]


STORED = {
    "backend": "vllm",
    "model": "/store/m:1",
    "model_name": "team/model",
    "adapters": {"voice": "/store/a:1"},
}


@pytest.mark.parametrize(
    ("variables", "changes"),
    [
        ({"TOKENLINE_MODEL": ""}, {}),
        ({"tokenline_backend": "pt"}, {"backend": "pytorch"}),
        ({"TOKENLINE_ADAPTERS": "own=/own"}, {"adapters": {"own": "/own"}}),
        ({"TOKENLINE_MODEL": "other"}, {"model": "other", "model_name": "other", "adapters": {}}),
    ],
)
def test_variables_win_over_what_a_bento_was_built_with(monkeypatch, variables, changes):
    arguments = bento.Arguments(
        backend="vllm", model_name="team/model", model_tag="m:1", adapter_tags={"voice": "a:1"}
    )
    monkeypatch.setattr("bentoml.use_arguments", lambda _: arguments)
    monkeypatch.setattr(bento, "_folder", "/store/{}".format)
    monkeypatch.setattr("os.environ", dict(variables))
    bento.export_defaults()
    assert {name: getattr(read_settings(), name) for name in STORED} == STORED | changes
