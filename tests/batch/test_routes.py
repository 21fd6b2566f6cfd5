"""Every route through the real API, on a server and in this process."""

import anthropic
import openai
import pytest

from tests.batch.kit import request, requests
from tests.conftest import ADMIN_KEY
from tests.support import models
from tests.support.fake import FakeRunner
from tokenline import Client, TokenlineError, layout
from tokenline.contract import RunnerStatus

CHAT = [{"role": "user", "content": "Hi"}]
TEXT = "Rain\u2028, 東北!"


@pytest.fixture(params=["server", "process"])
def place(request, fake, monkeypatch):
    """The flags that say where to run, and the runner there."""
    fake.says(TEXT)
    if request.param == "server":
        return ["--endpoint", fake.url], fake.runner
    return request.getfixturevalue("in_process")


@pytest.fixture
def in_process(fake, monkeypatch):
    runner = FakeRunner()
    runner.script = fake.runner.script
    monkeypatch.setattr(layout, "make_runner", lambda *_: runner)
    monkeypatch.setattr("tokenline.text.codec.Codec.load", lambda *_, **__: fake.engine.codec)
    return ["--model", str(models.hub_folder()), "--served-model-name", models.SMOL], runner


def test_each_route_gives_the_body_that_its_sdk_reads(files, place):
    files.write(
        request("chat", "/v1/chat/completions", model=models.SMOL, messages=CHAT, colour="red"),
        request("completion", prompt="Hi", n=2),
        request("response", "/v1/responses", input="Hi"),
        request("message", "/v1/messages", model=models.SMOL, messages=CHAT, max_tokens=50),
        request("native", "/v1/stream", prompt="Hi", logprobs=1, return_token_ids=True),
        request("openllm", "/v1/generate", prompt="Hi"),
        request("demo", "/generate", prompt="Hi"),
        request("refused", prompt="Hi", max_tokens=9000),
    )
    assert "8 of 8 lines done, 1 with errors" in files.run(*place[0])
    bodies, results = files.bodies(), {result["custom_id"]: result for result in files.results()}
    chat = openai.types.chat.ChatCompletion.model_validate(bodies["chat"])
    completion = openai.types.Completion.model_validate(bodies["completion"])
    response = openai.types.responses.Response.model_validate(bodies["response"])
    message = anthropic.types.Message.model_validate(bodies["message"])
    [native] = bodies["native"]["choices"]
    texts = [chat.choices[0].message.content, *(choice.text for choice in completion.choices)]
    texts += [response.output_text, message.content[0].text, native["text"]]
    texts += [bodies["openllm"]["outputs"][0]["text"], bodies["demo"]["text"][0][len("Hi") :]]
    assert texts == [TEXT] * 8
    assert [entry["token_id"] for entry in native["logprobs"]] == native["token_ids"]
    assert bodies["native"]["prompt_token_ids"] == models.load_tokenizer().encode("Hi")
    assert bodies["response"]["store"] is False
    assert results["chat"]["response"]["request_id"] == chat.id
    assert results["chat"]["response"]["headers"] == {"X-Tokenline-Ignored": "colour"}
    error = openai.types.BatchError.model_validate(results["refused"]["error"])
    assert (error.code, error.line) == ("context_length_exceeded", 8)
    assert results["refused"]["response"]["status_code"] == 400
    assert error.message == "line 8: " + bodies["refused"]["error"]["message"]


def test_a_stream_that_fails_midway_is_an_error_line(files, place):
    flags, runner = place
    runner.script = [*runner.script, TokenlineError("the step failed")]
    files.write(request("native", "/v1/stream"))
    files.run(*flags)
    [result] = files.results()
    assert result["response"]["status_code"] == 500
    assert result["error"]["message"] == "line 1: the step failed"


def test_a_line_picks_its_adapter_and_its_result_names_the_weights(
    files, fake, in_process, adapter_folder
):
    files.write(request("tuned", prompt="Hi", model="mine"), request("base"))
    with Client(fake.url, api_key=ADMIN_KEY) as client:
        digest = client.add_adapter("mine", adapter_folder).digest
        client.remove_adapter("mine")
    flags, runner = in_process
    files.run(*flags, "--adapter", f"mine={adapter_folder}")
    headers = {each["custom_id"]: each["response"].get("headers") for each in files.results()}
    assert headers == {"tuned": {"X-Adapter-Digest": digest}, "base": None}
    assert {job.adapter for job in runner.jobs} == {digest, None}


def test_a_model_in_this_process_ignores_a_servers_variables(files, in_process):
    files.write(*requests(3))
    variables = {"TOKENLINE_API_KEY": "secret", "TOKENLINE_ENDPOINT": "::"}
    assert "3 of 3 lines done, 0 with errors" in files.run(*in_process[0], env=variables)


def test_a_dead_runner_stops_the_run_and_writes_no_errors(files, in_process):
    flags, runner = in_process
    runner.status = lambda: RunnerStatus(ready=not runner.jobs, alive=not runner.jobs, running=0)
    files.write(*requests(3))
    assert "stopped working" in files.run(*flags, "--concurrency", "1", exit_code=1)
    assert files.custom_ids() == ["r0"]


def test_a_bad_setting_or_model_is_one_line_and_a_finished_batch_loads_none(files, stub):
    files.write(*requests(1))
    assert "MAX_NUM_SEQS='0'" in files.run("--max-num-seqs", "0", exit_code=1)
    no_model = ["--model", str(files.input.parent)]
    assert "TOKENLINE_MODEL" in files.run(*no_model, exit_code=1)
    assert "not for an endpoint" in files.run(*no_model, server=stub, exit_code=2)
    files.run(env={"TOKENLINE_ENDPOINT": stub.url})
    assert "1 of 1 lines done" in files.run(*no_model)
