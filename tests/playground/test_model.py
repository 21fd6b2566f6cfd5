"""The page on the real service, against the same requests made directly."""

import pytest

from tests.playground.browser import expect
from tests.support.server import joined

pytestmark = [pytest.mark.browser, pytest.mark.parametrize("backend", ["pytorch"], indirect=True)]

GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
async def real(ui, server):
    await ui.open(server.url)
    await ui.field("Temperature").fill("0")
    await ui.field("Max tokens").fill("12")
    return ui


async def test_the_log_gives_the_address_of_a_page_that_chats(real, server):
    address, _, _conversation_id = real.page.url.partition("#")
    assert f"The playground is at {address}\n" in server.log
    await real.say("What is the capital of France?")
    await expect(real.texts).to_contain_text("Paris")
    await expect(real.replies).to_contain_text("ms to first token")
    assert all(request.url.startswith(f"{server.url}/") for request in real.requests)


async def test_each_compared_column_has_its_own_adapter_and_history(real, server):
    for _ in range(2):
        await real.button("+ Compare").click()
    await expect(real.button("+ Compare")).to_be_hidden()
    await real.field("Adapter of column 3").select_option("Blend…")
    await real.field("Weight of part 2").last.fill("1.5")
    questions = ["Tell me about the sea.", "Why?"]
    for question in questions:
        await real.say(question)
    labels = await real.replies.get_by_role("heading", level=3).all_inner_texts()
    assert labels == ["Base model", "first", "0.5 first + 1.5 second"] * 2

    histories = []
    for column, adapter in enumerate([None, "first", {"first": 0.5, "second": 1.5}]):
        messages = []
        for turn, question in enumerate(questions):
            messages.append({"role": "user", "content": question})
            sent = real.sent[3 * turn + column]
            assert (sent["messages"], sent.get("adapter")) == (messages, adapter)
            text = joined(server.stream(messages=messages, adapter=adapter, **GREEDY))
            messages.append({"role": "assistant", "content": text})
        histories.append(messages[1]["content"])
        await expect(real.texts.nth(column)).to_have_text(histories[-1])
    assert len(set(histories)) > 1
