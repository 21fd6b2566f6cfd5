"""Tool calls, and the results that a user types for them."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.playground.browser import expect
from tests.support.models import load_tokenizer

pytestmark = pytest.mark.browser


def call(city):
    return f'<tool_call>{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}</tool_call>'


@pytest.fixture
async def called(ui, tuned):
    """The model has answered with two calls."""
    tuned.says(call("Oslo") + call("<b>Rome</b>"))
    await ui.open(tuned.url)
    await ui.button("Insert an example").click()
    await ui.say("Weather?")
    return ui


async def test_calls_are_shown_and_their_results_go_back_to_the_model(called, tuned):
    calls = called.page.locator(".tool-calls figure")
    await expect(calls.locator("strong")).to_have_text(["get_weather"] * 2)
    arguments = [json.loads(text) for text in await calls.locator("code").all_inner_texts()]
    assert arguments == [{"city": "Oslo"}, {"city": "<b>Rome</b>"}]
    await called.button("Send results").click()
    await expect(called.field("Result of get_weather").first).to_be_focused()
    for index, result in enumerate(["snow", "sun"]):
        await called.field("Result of get_weather").nth(index).fill(result)
    await called.reload()
    tuned.says("Cold, then warm.")
    await called.button("Send results").click()
    await expect(called.texts.last).to_have_text("Cold, then warm.")
    await called.finish()
    await called.say("Thanks")

    messages = called.sent[-1]["messages"]
    assert called.histories[-1] == ["Weather?", "", "snow", "sun", "Cold, then warm.", "Thanks"]
    ids = [made["id"] for made in messages[1]["tool_calls"]]
    assert [message["tool_call_id"] for message in messages[2:4]] == ids
    prompt = load_tokenizer().decode(tuned.runner.jobs[1].prompt_ids)
    assert '{"city": "Oslo"}' in prompt
    assert "<tool_response>\nsnow\n</tool_response>" in prompt


async def test_calls_that_got_no_results_are_left_out_of_the_history(called):
    await called.say("Never mind")
    assert called.histories[-1] == ["Never mind"]
    await expect(called.button("Send results")).to_have_count(1)  # of the new turn alone


async def test_tools_that_are_not_json_are_pointed_at(chat):
    await chat.field("Tools").fill("[{")
    await chat.start("Keep me")
    await expect(chat.field("Tools")).to_be_focused()
    await expect(chat.message).to_have_value("Keep me")
    assert chat.sent == []


async def test_the_python_snippet_spells_a_tools_constants_as_python_does(called, tuned):
    schema = {"type": "object", "additionalProperties": True, "default": None}
    tool = {"function": {"name": "get_weather", "strict": False, "parameters": schema}}
    await called.field("Tools").fill(json.dumps([tool]))
    await called.button("Regenerate").click()
    await called.finish()
    command = [sys.executable, "-c", await called.copy("Copy as Python")]
    assert "get_weather" in await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert tuned.runner.jobs[2].prompt_ids == tuned.runner.jobs[1].prompt_ids
