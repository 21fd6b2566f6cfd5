"""Agents read a file and report on it. The model is scripted, and has a template that reasons."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from tests.compat import agents
from tests.compat.agents import KEY, cached_share, isolated, jobs_with, run_agent
from tests.compat.venvs import python_of
from tests.text.templates import TEMPLATES

pytestmark = pytest.mark.heavy

TASK = "Which word is in the note?"
THOUGHT = "I should open that file."
NOTE = "The word is marmalade."
ANSWER = "It says 東北季風 🦩, and marmalade."


@contextlib.contextmanager
def two_turns(folder, tool, **arguments):
    """A server whose model calls `tool` and then answers. On leaving, checks both prompts."""
    offered = f'"name": "{tool}"'
    call = f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"

    def answer(prompt):
        is_first = offered in prompt and NOTE not in prompt
        return f"<think>{THOUGHT}</think>{call}" if is_first else ANSWER

    (folder / "note.txt").write_text(NOTE)
    (template := folder / "template.jinja").write_text(TEMPLATES["qwen3"], "utf-8")
    with agents.serve_scripted(
        answer, chat_template=template, served_model_aliases=["local"]
    ) as server:
        yield server
    first, second = jobs_with(server, offered)
    assert jobs_with(server, NOTE) == jobs_with(server, THOUGHT) == [second]
    assert cached_share(first, second) >= 0.9


@isolated("claude")
def test_claude_code_takes_two_turns(tmp_path):
    with two_turns(tmp_path, "Read", file_path=str(tmp_path / "note.txt")) as server:
        env = {
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": "local",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(agents.CONTEXT_LENGTH),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        printed = run_agent("claude", ["-p", TASK, "--output-format=json"], home=tmp_path, env=env)

    report = json.loads(printed)
    assert (report["result"], report["num_turns"]) == (ANSWER, 2)
    assert report["usage"]["input_tokens"] == sum(len(j.prompt_ids) for j in server.runner.jobs)
    assert report["modelUsage"]["local"]["contextWindow"] == agents.CONTEXT_LENGTH


@isolated("opencode")
@pytest.mark.parametrize("package", ["@ai-sdk/openai-compatible", "@ai-sdk/anthropic"])
def test_opencode_takes_two_turns(tmp_path, package):
    with two_turns(tmp_path, "read", filePath=str(tmp_path / "note.txt")) as server:
        provider = {
            "npm": package,
            "options": {"baseURL": f"{server.url}/v1", "apiKey": KEY},
            "models": {"local": {"limit": {"context": agents.CONTEXT_LENGTH, "output": 4096}}},
        }
        config = {"provider": {"tokenline": provider}, "model": "tokenline/local"}
        (tmp_path / "opencode.json").write_text(json.dumps(config))
        env = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}
        printed = run_agent("opencode", ["run", TASK], home=tmp_path, env=env)

    assert printed.strip() == ANSWER


@pytest.mark.parametrize(
    ("client", "program", "path", "model"),
    [
        ("litellm", "use_litellm_tools.py", "", "anthropic/local"),
        ("litellm", "use_litellm_tools.py", "/v1", "openai/local"),
        ("pydantic-ai", "use_pydantic_ai_messages.py", "", "local"),
    ],
)
def test_a_library_takes_two_turns(tmp_path, client, program, path, model):
    command = [python_of(client), Path(__file__).parent / "programs" / program]
    with two_turns(tmp_path, "read", path="note.txt") as server:
        printed = subprocess.check_output(
            [*command, server.url + path, model, KEY, TASK, NOTE],
            env={"HOME": str(tmp_path), "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        )

    assert json.loads(printed.splitlines()[-1]) == ANSWER
