"""The agents that speak Responses, with their default settings, through a tool loop."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.compat.agents import KEY, cached_share, isolated, jobs_with, run_agent, serve_scripted
from tests.compat.venvs import python_of
from tests.support.models import SMOL, hub_folder
from tests.support.server import serve

pytestmark = pytest.mark.heavy

PROGRAMS = Path(__file__).parent / "programs"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CITIES = ["Taipei", "Oslo"]
ANSWERS = [{"city": city, "celsius": 23} for city in CITIES]
CODEX_CONFIG = """
model = "{model}"
model_provider = "tokenline"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.tokenline]
name = "tokenline"
base_url = "{url}/v1"
env_key = "TOKENLINE_API_KEY"
wire_api = "responses"
"""


def report(client, program, server, *arguments):
    environment = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    command = [python_of(client), PROGRAMS / program, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forecast(prompt):
    city = "Oslo" if "Oslo" in prompt else "Taipei"
    if "23 degrees" in prompt:
        return json.dumps({"city": city, "celsius": 23})
    return call("get_weather", city=city)


def assert_two_turns_share_their_prefix(server, question):
    """Only whole pages of 32 tokens are cached, so 90% is sure from 320 tokens on."""
    first, second = jobs_with(server, question)
    assert cached_share(first, second) >= 0.9


def test_the_agents_sdk_calls_a_tool_and_gives_a_typed_answer():
    with serve_scripted(forecast, served_model_name="agent") as server:
        got = report("openai-agents", "use_openai_agents.py", server, "agent")
        assert (got["cities"], got["answers"]) == (CITIES, ANSWERS)
        for city in CITIES:
            assert_two_turns_share_their_prefix(server, f"in {city}?")


def test_the_agents_sdk_does_so_on_a_real_model():
    with serve(model=hub_folder(LARGE), served_model_name="agent", max_model_len=2048) as server:
        settings = json.dumps({"temperature": 0})
        got = report("openai-agents", "use_openai_agents.py", server, "agent", settings)
    assert (got["cities"], got["answers"]) == (CITIES, ANSWERS)
    for (first, _), (_, cached) in zip(got["input_tokens"], got["cached_tokens"], strict=True):
        assert cached >= 0.9 * first


def test_pydantic_ai_calls_a_tool():
    with serve_scripted(forecast) as server:
        got = report("pydantic-ai", "use_pydantic_ai.py", server, SMOL)
        assert (got["api"], got["cities"]) == ("OpenAIResponsesModel", CITIES)
        assert [*map(json.loads, got["answers"])] == ANSWERS
        for city in CITIES:
            assert_two_turns_share_their_prefix(server, f"in {city}?")


@isolated("codex")
def test_codex_reads_a_file(tmp_path):
    def answer(prompt):
        if "cobalt" in prompt:
            return "The word is cobalt."
        return "I will read it.\n" + call("exec_command", cmd="cat note.txt")

    (tmp_path / "note.txt").write_text("cobalt\n")
    (tmp_path / ".codex").mkdir()
    question = "Which word is in note.txt?"
    with serve_scripted(answer) as server:
        config = CODEX_CONFIG.format(model=SMOL, url=server.url)
        (tmp_path / ".codex" / "config.toml").write_text(config)
        arguments = ["exec", "--skip-git-repo-check", question]
        printed = run_agent("codex", arguments, home=tmp_path, env={"TOKENLINE_API_KEY": KEY})
        assert printed.strip() == "The word is cobalt."
        assert_two_turns_share_their_prefix(server, question)
