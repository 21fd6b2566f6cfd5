"""Command-line agents, with their own instructions and tools, read a file and report on it."""

import json

import pytest

from tests.compat.agents import KEY, cached_share, isolated, jobs_with, run_agent, serve_scripted

pytestmark = pytest.mark.heavy

TASK = "Which word is in the note?"
NOTE = "The word is marmalade."
ANSWER = "It says 東北季風 🦩, and marmalade."


def reading(tool, **arguments):
    """A model that calls `tool`, and answers once its prompt holds the note."""
    call = f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"
    return lambda prompt: ANSWER if NOTE in prompt or f'"{tool}"' not in prompt else call


def assert_two_turns(server, tool):
    turns = jobs_with(server, TASK)
    first, second = (job for job in jobs_with(server, f'"{tool}"') if job in turns)
    assert jobs_with(server, NOTE) == [second]
    assert cached_share(first, second) >= 0.9
    print(len(first.prompt_ids), cached_share(first, second))


@isolated("claude")
def test_claude_code_takes_two_turns(tmp_path):
    note = tmp_path / "note.txt"
    note.write_text(NOTE)
    with serve_scripted(
        reading("Read", file_path=str(note)), served_model_aliases=["local"]
    ) as server:
        env = {
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": "local",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "local",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        printed = run_agent("claude", ["-p", TASK, "--output-format=json"], home=tmp_path, env=env)

    report = json.loads(printed)
    assert (report["result"], report["num_turns"]) == (ANSWER, 2)
    assert report["usage"]["input_tokens"] == sum(len(j.prompt_ids) for j in server.runner.jobs)
    assert_two_turns(server, "Read")


@isolated("opencode")
def test_opencode_takes_two_turns(tmp_path):
    note = tmp_path / "note.txt"
    note.write_text(NOTE)
    with serve_scripted(
        reading("read", filePath=str(note)), served_model_aliases=["local"]
    ) as server:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{server.url}/v1", "apiKey": KEY},
            "models": {"local": {"limit": {"context": 65536, "output": 4096}}},
        }
        config = {"provider": {"tokenline": provider}, "model": "tokenline/local"}
        (tmp_path / "opencode.json").write_text(json.dumps(config))
        env = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}
        printed = run_agent("opencode", ["run", TASK], home=tmp_path, env=env)

    assert printed.strip() == ANSWER
    assert_two_turns(server, "read")
