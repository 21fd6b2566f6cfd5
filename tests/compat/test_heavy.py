"""Clients that need environments of their own, run unchanged against the real service."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import transformers

from tests.compat.venvs import python_of
from tests.support.models import SMOL, hub_folder
from tests.support.server import joined

pytestmark = pytest.mark.heavy

PROGRAMS = Path(__file__).parent / "programs"
PROMPT = "東北季風如何影響台灣氣候？"
MESSAGES = [{"role": "user", "content": PROMPT}]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture
def run(tmp_path):
    """Runs a client's Python with no telemetry and no downloads, and returns what it printed."""
    for corpus in ["corpora/stopwords", "tokenizers/punkt", "tokenizers/punkt_tab"]:
        (tmp_path / corpus).mkdir(parents=True)  # else importing LlamaIndex fetches them
    environment = os.environ | {
        "NLTK_DATA": str(tmp_path),
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "OPENLLM_DO_NOT_TRACK": "true",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LANGSMITH_TRACING": "false",
        "OPENAI_API_KEY": "none",
    }

    def run(client, *arguments):
        command = [python_of(client), *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.fixture
def report(run):
    def report(client, program, *arguments):
        return json.loads(run(client, PROGRAMS / program, *arguments).splitlines()[-1])

    return report


@pytest.fixture(scope="module")
def completion(server):
    return joined(server.stream(prompt=PROMPT, **GREEDY))


@pytest.fixture(scope="module")
def chat_reply(server):
    return joined(server.stream(messages=MESSAGES, **GREEDY))


def test_litellm_takes_a_second_turn_and_knows_an_overflow(server, report):
    got = report("litellm", "use_litellm.py", server.url, SMOL)

    assert got["calls"] == ["get_weather"] * 2
    assert all(first < second for first, second in got["prompt_tokens"])
    assert got["overflows"] == ["ContextWindowExceededError"] * 3


def test_langchain_chats_calls_tools_and_parses(server, report, chat_reply):
    got = report("langchain", "use_langchain.py", server.url, SMOL, PROMPT)

    assert got["whole"] == got["streamed"] == chat_reply
    for (call,) in (got["calls"], got["streamed_calls"]):
        assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    before_result, after_result = got["prompt_tokens"]
    assert after_result > before_result
    assert got["structured"].keys() == {"city", "is_large"}


@pytest.mark.parametrize("client", ["llamaindex", "llamaindex-old"])
def test_llamaindex_is_answered_at_every_address(server, report, client, completion, chat_reply):
    got = report(client, "use_llamaindex.py", server.url, SMOL, PROMPT)

    for path in ["/generate", "/v1/completions", "/completions"]:
        assert got[path] == {"whole": PROMPT + completion, "streamed": completion}
    if client == "llamaindex":
        assert got["openai_like"] == {"whole": chat_reply, "streamed": chat_reply}


def test_openllm_client_generates_streams_and_renders_messages(server, report, completion):
    got = report("openllm", "use_openllm.py", server.url, PROMPT)

    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder())
    (output,) = got["whole"]["outputs"]
    assert (got["healthy"], got["model_id"]) == (True, SMOL)
    assert output["text"] == got["streamed"] == got["async"] == completion
    assert len(output["logprobs"]) == len(output["token_ids"])
    assert got["whole"]["prompt_token_ids"] == tokenizer.encode(PROMPT)
    assert len(got["whole"]["prompt_logprobs"]) == len(tokenizer.encode(PROMPT))
    assert got["adapted"] == joined(server.stream(prompt=PROMPT, adapter="first", **GREEDY))
    assert got["rendered"] == tokenizer.apply_chat_template(MESSAGES, tokenize=False)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_measures_without_errors(server, run, tmp_path, route):
    run(
        "guidellm",
        *("-m", "guidellm", "run", "--disable-console"),
        f"--backend=kind=openai_http,target={server.url},request_format={route},model={SMOL}",
        f"--tokenizer=kind=huggingface_auto,model={hub_folder()}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=4",
        "--data=kind=synthetic_text,prompt_tokens=16,output_tokens=6",
        f"--output=kind=json,path={tmp_path / 'out.json'}",
    )

    (benchmark,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [6] * 4


def test_lm_eval_scores_equal_those_of_its_transformers_back_end(server, report):
    local = f"pretrained={hub_folder()},dtype=float32,device=cpu"
    remote = f"base_url={server.url}/v1/completions,model={SMOL},tokenizer={hub_folder()}"
    expected = report("lm-eval", "use_lm_eval.py", "hf", local)
    got = report("lm-eval", "use_lm_eval.py", "local-completions", remote)

    assert got["generate_until"] == expected["generate_until"]
    for task in ["multiple_choice", "loglikelihood_rolling"]:
        assert got[task]["score"] == pytest.approx(expected[task]["score"], abs=1e-4)
        assert flat(got[task]["answers"]) == pytest.approx(
            flat(expected[task]["answers"]), abs=2e-3
        )


def flat(nested):
    if not isinstance(nested, list):
        return [float(nested)]
    return [number for item in nested for number in flat(item)]
