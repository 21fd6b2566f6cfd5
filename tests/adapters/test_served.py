"""Adapters through the real service, on each runner, against peft."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.conftest import ADMIN_KEY
from tests.support.adapters import lora_tensors, write_adapter
from tests.support.compare import assert_greedy
from tests.support.models import hub_folder, load_reference, load_tokenizer, save_adapter
from tests.support.server import joined

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
OPENING = "My favourite thing about the sea is"  # open-ended, so that small changes show


@pytest.fixture
def http(server):
    """Whatever a test puts under the name `trial` is removed after it."""
    with httpx.Client(base_url=f"{server.url}/v1/adapters", headers=ADMIN, timeout=300) as client:
        yield client
        client.delete("trial")


@pytest.fixture(scope="module")
def reference(smol_adapters):
    """peft's model, switched to `first`, `second` or `blend`, or to the base for None."""
    model = load_reference(hub_folder(), smol_adapters["first"])
    model.load_adapter(smol_adapters["second"], "second")
    model.add_weighted_adapter(["default", "second"], [0.7, 0.3], "blend", combination_type="cat")

    def switch(name):
        model.base_model.set_adapter({None: [], "first": "default"}.get(name, name))
        return model.requires_grad_(False)

    return switch


def put(http, folder):
    return http.put("trial", json={"source": str(folder)})


def ask(server, adapter, prompt=OPENING):
    return server.stream(prompt=prompt, adapter=adapter, max_tokens=4, **GREEDY)


def logprobs_of(events):
    return [entry["logprob"] for event in events for entry in event.get("logprobs", ())]


def assert_written_by(model, events, prompt=OPENING):
    prompt_ids = load_tokenizer().encode(prompt)
    assert_greedy(model, prompt_ids, joined(events, "token_ids"), logprobs_of(events))


def test_the_adapters_in_the_settings_are_listed(server):
    entries = httpx.get(f"{server.url}/v1/adapters").json()["data"]
    listed = [(entry["name"], entry["rank"], entry["loaded"]) for entry in entries]
    assert listed == [("first", 8, True), ("second", 8, True)]


def test_two_adapters_and_the_base_answer_as_if_alone_together_and_in_turn(server, reference):
    names = ["first", None, "second"]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda name: ask(server, name), names))
    for name, events in zip(names, together, strict=True):
        assert_written_by(reference(name), events)
        assert_written_by(reference(name), ask(server, name))
    for one, other in itertools.combinations(map(logprobs_of, together), 2):
        assert one != pytest.approx(other, abs=0.005)  # so a mix-up would have shown


def test_an_adapter_for_another_model_is_refused_and_the_name_still_serves(
    server, http, reference, smol_adapters, tmp_path
):
    put(http, smol_adapters["first"])
    stray = {key.replace("layers.0", "blocks.0"): value for key, value in lora_tensors().items()}
    for tensors, cause in [(stray, "match no linear"), (lora_tensors(), "another base model")]:
        reply = put(http, write_adapter(tmp_path, tensors=tensors))
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]
    assert_written_by(reference("first"), ask(server, "trial"))


PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 5}}
EXTRAS = {"use_dora": True, "bias": "all", "modules_to_save": ["norm"]}


@pytest.mark.parametrize(
    ("kind", "lacking_in_vllm"),
    [
        ({**PATTERNS, "target_modules": ["q_proj", "v_proj"]}, []),
        ({**EXTRAS, "target_modules": ["v_proj", "lm_head"]}, ["DoRA", "modules_to_save"]),
    ],
)
def test_a_kind_gives_pefts_output_or_is_refused_with_the_cause(
    server, backend, http, tmp_path, kind, lacking_in_vllm
):
    reply = put(http, save_adapter(hub_folder(), tmp_path, spread=0.02, **kind))
    if backend == "vllm" and lacking_in_vllm:
        assert reply.status_code == 400
        assert all(cause in reply.json()["error"]["message"] for cause in lacking_in_vllm)
    else:
        assert reply.status_code == 200, reply.text
        assert_written_by(load_reference(hub_folder(), tmp_path), ask(server, "trial"))


def test_a_blend_gives_pefts_output_or_is_refused(server, backend, reference):
    weights = {"first": 0.7, "second": 0.3}
    if backend == "vllm":
        reply = server.post("/v1/stream", {"prompt": OPENING, "adapter": weights})
        assert reply.status_code == 400
        assert "blend" in reply.json()["error"]["message"]
    else:
        assert_written_by(reference("blend"), ask(server, weights))


def test_nothing_cached_under_old_weights_is_used_for_new_ones(
    server, http, reference, smol_adapters
):
    prompt = " ".join(f"Item {number} is in stock." for number in range(20))
    put(http, smol_adapters["first"])
    ask(server, "trial", prompt)
    assert ask(server, "trial", prompt)[-1]["usage"]["cached_tokens"] > 0
    put(http, smol_adapters["second"])
    events = ask(server, "trial", prompt)
    assert events[-1]["usage"]["cached_tokens"] == 0
    assert_written_by(reference("second"), events, prompt)


def test_a_request_finishes_on_its_weights_when_they_are_removed(server, http, tmp_path):
    put(http, save_adapter(hub_folder(), tmp_path, spread=0.03, target_modules=["v_proj"]))
    body = {"prompt": OPENING, "adapter": "trial", "max_tokens": 1000, **GREEDY}
    with httpx.stream("POST", f"{server.url}/v1/stream", json=body, timeout=300) as reply:
        lines = (event for line in reply.iter_lines() if "seq" in (event := json.loads(line)))
        events = [next(lines), next(lines)]
        assert http.delete("trial").status_code == 204
        assert server.post("/v1/stream", body).status_code == 404
        server.stream(prompt=OPENING, max_tokens=8, **GREEDY)  # let some more steps pass
        assert httpx.delete(f"{server.url}/v1/stream/{events[0]['id']}").status_code == 204
        events += lines
    assert events[-1]["type"] == "done"
    assert len(joined(events, "token_ids")) > 1
    assert_written_by(load_reference(hub_folder(), tmp_path), events)
