"""Keys, limits, usage, the log and the metrics, over HTTP."""

import logging
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.tenants.conftest import TENANTS, keys_text
from tests.support.fake import eventually
from tokenline.callers import ADMIN, STRANGER
from tokenline.engine.accounts import TokenBucket
from tokenline.errors import OverloadedError

STREAM, BODY = "POST /v1/stream", {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_an_edit_adds_and_revokes_keys_but_a_bad_one_changes_nothing(service, call):
    path = service.engine.settings.keys_file
    assert refusal(call("late", STREAM, BODY)) == (401, "invalid_api_key")
    path.write_text(keys_text(TENANTS | {"late": ""}))
    eventually(lambda: call("late", STREAM, BODY).status_code == 200)
    path.write_text("[tenants")
    eventually(lambda: call("late", STREAM, BODY).is_success and service.engine.keys.is_refused)
    assert call("late", STREAM, BODY).status_code == 200
    assert "tokenline_keys_file_refused 1.0" in service.engine.render_metrics(STRANGER)
    path.write_text(keys_text(TENANTS))
    eventually(lambda: call("late", STREAM, BODY).status_code == 401)


def test_the_limit_on_sequences_is_one_tenants_alone(service, call):
    service.runner.paused = True
    with closing(call("narrow", STREAM, BODY | {"n": 2}, stream=True)):
        refused = call("narrow", STREAM, BODY)
        with closing(call("acme", STREAM, BODY, stream=True)) as other:
            assert other.status_code == 200
    assert refusal(refused) == (429, "sequence_limit") and refused.headers["retry-after"] == "1"
    service.runner.paused = False
    eventually(lambda: not service.runner.running)
    assert call("narrow", STREAM, BODY | {"n": 2}).status_code == 200
    assert refusal(call("narrow", STREAM, BODY | {"n": 3})) == (400, "limit_exceeded")
    prompts = {"prompt": ["a", "b", "c"]}
    service.runner.paused = True
    assert refusal(call("narrow", "POST /v1/completions", prompts)) == (400, "limit_exceeded")


def test_the_limit_on_tokens_cuts_no_reply_and_says_when_to_come_back(call):
    reply = call("metered", "POST /v1/completions", BODY | {"prompt": [[1, 2, 3, 4]] * 8})
    assert reply.json()["usage"]["total_tokens"] == 64
    refused = call("metered", STREAM, BODY)
    assert refusal(refused) == (429, "token_limit")
    assert 60 < int(refused.headers["retry-after"]) <= 620
    assert call("acme", STREAM, BODY).status_code == 200


def test_an_allowance_is_enough_after_the_wait_that_it_named(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tokenline.engine.accounts.monotonic", lambda: now[0])
    bucket = TokenBucket()
    bucket.tokens_per_minute = 120
    now[0] += 3600  # no more than a minute's tokens are saved up
    bucket.spend(100)
    for wanted, seconds in [(50, 15), (500, 60)]:
        with pytest.raises(OverloadedError) as refused:
            bucket.check("early", wanted)
        assert refused.value.retry_after_seconds == seconds
        now[0] += seconds
        bucket.check("in time", wanted)
        bucket.spend(wanted)


def test_usage_adds_up_the_replies_and_a_tenant_sees_only_its_own(call):
    for adapter, n in [(None, 2), ("shared", 1), ("shared@1", 1), ("acme-secret", 1)]:
        call("counted", STREAM, BODY | {"adapter": adapter, "n": n})
    call("acme", STREAM, BODY)
    same = {"tenant": "counted", "cached_tokens": 0, "completion_tokens": 8}
    rows = [
        same | {"adapter": None, "requests": 1, "prompt_tokens": 3},
        same | {"adapter": "shared", "requests": 2, "prompt_tokens": 6},
    ]
    assert call("counted", "GET /v1/usage").json()["data"] == rows
    everyones = call("admin", "GET /v1/usage").json()["data"]
    assert all(row in everyones for row in rows) and "acme" in {row["tenant"] for row in everyones}
    assert all(row["tenant"] is None for row in call("api", "GET /v1/usage").json()["data"])


def test_each_line_of_the_log_names_the_tenant(call, caplog):
    caplog.set_level(logging.INFO, "tokenline")
    reply = call("acme", "POST /v1/completions", BODY | {"model": "shared", "made_up_here": 1})
    eventually(lambda: len(caplog.messages) == 2)
    assert all(line.endswith(" tenant=acme") for line in caplog.messages)
    digest = reply.headers["x-adapter-digest"]
    assert f"adapter='shared' digest={digest} version=1 " in caplog.text


def test_routers_get_their_gauges_and_adapters_names_only_with_a_key(service, call):
    def samples(caller):
        families = text_string_to_metric_families(service.engine.render_metrics(caller))
        return {sample.name: sample for family in families for sample in family.samples}

    service.runner.paused = True
    with closing(call("acme", STREAM, BODY | {"adapter": "acme-secret", "n": 9}, stream=True)):
        eventually(lambda: service.runner.running == 8)
        shown, hidden = samples(ADMIN), samples(STRANGER)
        assert "acme" not in service.engine.render_metrics(service.engine.keys.find(b"beta-key"))
    assert shown["vllm:lora_requests_info"].labels == {
        "max_lora": "256",
        "running_lora_adapters": "acme-secret",
        "waiting_lora_adapters": "",
    }
    assert "acme" not in str(hidden)
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [hidden[f"vllm:{name}"].value for name in gauges] == [8, 1, 0]
