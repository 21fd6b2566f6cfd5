"""The model's `generation_config.json` gives what a request leaves out."""

import json
from dataclasses import replace

import pytest

from tests.support.dialects import DIALECTS
from tests.support.fake import serve_fake
from tests.support.models import hub_folder
from tokenline import Client
from tokenline.contract import Sampling
from tokenline.engine.defaults import GenerationDefaults
from tokenline.errors import StartupError

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
SAMPLING |= {"presence_penalty": 0.5, "frequency_penalty": 0.25}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for file in hub_folder().iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    config = SAMPLING | {"max_new_tokens": 100, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    with serve_fake(model=str(folder)) as server:
        yield server


def last_sampling(server):
    return replace(server.runner.jobs[-1].sampling, logprobs=None)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_request_overrides_only_what_it_names(tuned, dialect):
    path, body = DIALECTS[dialect].request("a", False, {"temperature": 1, "top_k": -1})
    tuned.post(path, body).raise_for_status()
    assert last_sampling(tuned) == Sampling(**SAMPLING | {"temperature": 1, "top_k": 0})


def test_our_client_sends_no_defaults_of_its_own(tuned):
    with Client(tuned.url) as client:
        client.generate("a", top_p=None)
    assert last_sampling(tuned) == Sampling(**SAMPLING)


def test_openllms_client_is_told_the_defaults_that_it_sends_back(tuned):
    told = json.loads(tuned.post("/v1/metadata", {}).json()["configuration"])
    tuned.post("/v1/generate", {"prompt": "a", "llm_config": told}).raise_for_status()
    assert last_sampling(tuned) == Sampling(**SAMPLING)


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, 100),
        ({"max_tokens": 500}, 500),
        ({"prompt": [5] * 2000}, 48),
        ({"min_tokens": 200}, 200),
    ],
)
def test_max_new_tokens_is_a_default_and_no_limit(tuned, fields, max_tokens):
    tuned.stream(**{"prompt": "a"} | fields)
    assert tuned.runner.jobs[-1].max_tokens == max_tokens


def test_a_setting_turns_them_off(folder):
    with serve_fake(model=str(folder), generation_config="vllm") as server:
        server.stream(prompt=[5])
    assert (server.runner.jobs[0].sampling, server.runner.jobs[0].max_tokens) == (Sampling(), 2047)


@pytest.mark.parametrize("bad", ["-1", "NaN", '"warm"', "[1]"])
def test_a_bad_value_is_named_and_left_out(tmp_path, caplog, bad):
    (tmp_path / "generation_config.json").write_text(f'{{"temperature": {bad}, "top_k": 5.0}}')
    assert GenerationDefaults.read(tmp_path) == GenerationDefaults(top_k=5)
    assert "generation_config.json: temperature is" in caplog.text


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_broken_file_stops_the_start(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(StartupError, match=r"generation_config\.json .* JSON"):
        GenerationDefaults.read(tmp_path)
