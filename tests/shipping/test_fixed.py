"""What `tokenline build` fixes into a bento: settings, packages and their versions."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
import yaml
from packaging.requirements import Requirement

from tests.shipping.support import BENTOML, TOKENLINE, WHEEL_FOLDERS, attempt, run, serving
from tokenline.hosting import bento
from tokenline.settings import read_settings

pytestmark = pytest.mark.shipping
UV_ENV = {"UV_SYSTEM_CERTS": "1"}


def bento_folder(home):
    [manifest] = Path(home["BENTOML_HOME"]).glob("bentos/*/*/bento.yaml")
    return manifest.parent


def test_settings_a_draft_and_a_template_travel_with_the_bento(voiced, home, tmp_path):
    draft = shutil.copytree(voiced.model, tmp_path / "draft")
    (template := tmp_path / "plain.jinja").write_text("{{ messages[-1].content }}")
    flags = ["--quantization=int8", "--max-n=2", "--max-model-len=256", "--max-messages=9"]
    flags += ["--draft-model", draft, "--chat-template", template]
    builders = {"TOKENLINE_API_KEY": "hunter2", "TOKENLINE_MAX_STOP_STRINGS": "1"}
    tag = run(*TOKENLINE, "build", *voiced.arguments, *flags, env=home | builders)
    shutil.rmtree(draft)
    template.unlink()
    assert "hunter2" not in (bento_folder(home) / "bento.yaml").read_text()

    env = home | {"TOKENLINE_MAX_N": "3", "HF_HUB_OFFLINE": "1"}
    with serving(*BENTOML, "serve", tag, env=env, cwd=tmp_path) as server:
        assert "Q8_0" in server.log
        assert "Draft model:" in server.log
        listed = httpx.get(f"{server.url}/v1/models", timeout=60).json()["data"]
        assert listed[0]["max_model_len"] == 256
        ask = {"adapter": "voice", "max_tokens": 4, "n": 3, "stop": ["x", "y"]}
        events = server.stream(messages=[{"role": "user", "content": "Hi"}], **ask)
        assert events[-1]["usage"]["prompt_tokens"] == 1
        assert "limit of 3" in server.post("/v1/stream", ask | {"prompt": "a", "n": 4}).text


def test_a_gpu_image_for_the_pytorch_runner_has_a_compiler_and_no_vllm(voiced, home):
    origins = "https://${HOME}.example.com"
    flags = ["--backend=pt", "--device=cuda", "--package", "bitsandbytes >= 0.45"]
    flags += ["--adapter-dir=/mounted/later", "--allowed-origins", origins]
    run(*TOKENLINE, "build", voiced.model, *flags, env=home)
    manifest = yaml.safe_load((bento_folder(home) / "bento.yaml").read_text())
    assert manifest["args"]["settings"] == {
        "device": "cuda",
        "adapter_dir": "/mounted/later",
        "allowed_origins": origins,
    }
    [command] = manifest["image"]["commands"]
    assert "build-essential" in command
    assert "bitsandbytes>=0.45" in manifest["image"]["python_requirements"].split()
    assert "vllm" not in manifest["image"]["python_requirements"]


def test_a_lock_fixes_every_package_and_names_no_registry(voiced, home):
    wheels = [wheel for folder in WHEEL_FOLDERS for wheel in Path(folder).glob("torch-*+cpu-*.whl")]
    torch = ["--torch-wheel", wheels[0].as_uri()] if wheels else []
    run(*TOKENLINE, "build", voiced.model, "--lock", "--package=cowsay", *torch, env=home | UV_ENV)
    lines = (bento_folder(home) / "env/python/requirements.txt").read_text().splitlines()
    locked = {each.name: each for each in map(Requirement, filter(None, lines))}
    assert {"cowsay", "transformers", "starlette"} <= locked.keys()  # the last is no direct need
    assert str(locked["bentoml"].specifier) == f"=={version('bentoml')}"
    assert "cpu" in str(locked.pop("torch"))
    for name, requirement in locked.items():
        assert [each.operator for each in requirement.specifier] == ["=="]
        assert not name.startswith("nvidia-cu")


def test_a_lock_that_cannot_be_made_says_why_and_stores_nothing(voiced, home):
    flags = ["--lock", "--device=cuda", "--package=pydantic<2"]
    done = attempt(*TOKENLINE, "build", voiced.model, *flags, env=home | UV_ENV)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "--lock failed" in line
    assert "pydantic<2" in line
    assert not [*Path(home["BENTOML_HOME"]).glob("models/*")]


FIXED = {"quantization": "int4", "draft_model": "/store/d:1", "vllm_args": {"a": {"b": 1}}}


@pytest.mark.parametrize(
    ("variables", "changes"),
    [
        ({}, {}),
        ({"tokenline_quantization": "int8"}, {"quantization": "int8"}),
        ({"TOKENLINE_DRAFT_MODEL": ""}, {"draft_model": None}),
        ({"TOKENLINE_MODEL": "other"}, {"draft_model": None}),
    ],
)
def test_variables_win_over_fixed_settings(monkeypatch, variables, changes):
    settings = {"quantization": "int4", "vllm_args": json.dumps(FIXED["vllm_args"])}
    arguments = bento.Arguments(model_tag="m:1", draft_tag="d:1", settings=settings)
    monkeypatch.setattr("bentoml.use_arguments", lambda _: arguments)
    monkeypatch.setattr(bento, "_folder", "/store/{}".format)
    monkeypatch.setattr("os.environ", dict(variables))
    bento.export_defaults()
    assert {name: getattr(read_settings(), name) for name in FIXED} == FIXED | changes
