"""What the controls send."""

import asyncio
import re

import pytest

from tests.playground.browser import PHONE, expect
from tests.support.fake import eventually, serve_fake
from tests.support.models import hub_folder, load_tokenizer
from tokenline.errors import TokenlineError

pytestmark = pytest.mark.browser


async def test_the_system_prompt_and_sampling_controls_reach_the_runner(chat, fake):
    controls = {
        "Temperature": ("temperature", 0.25),
        "Top p": ("top_p", 0.9),
        "Top k": ("top_k", 7),
        "Min p": ("min_p", 0.05),
        "Seed": ("seed", 0),
        "Repetition": ("repetition_penalty", 1.2),
        "Presence": ("presence_penalty", -0.5),
        "Frequency": ("frequency_penalty", 0.75),
    }
    for label, (_, value) in controls.items():
        await chat.field(label).fill(str(value))
    await chat.field("Max tokens").fill("20")
    await chat.field("System prompt").fill("Be brief.")
    await chat.field("Stop strings").fill("never\n\n\\nthree")
    fake.says("one two\nthree four")
    await chat.say("Count.")
    [job] = fake.runner.jobs
    assert all(getattr(job.sampling, name) == value for name, value in controls.values())
    assert job.max_tokens == 20
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]
    assert load_tokenizer().decode(job.prompt_ids) == load_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert await chat.texts.inner_text() == "one two"


async def test_a_setting_out_of_range_is_pointed_at_and_the_message_kept(chat):
    await chat.field("Top p").fill("3")
    await chat.button("Settings").click()
    await chat.start("Keep me")
    await expect(chat.field("Top p")).to_be_focused()
    assert await chat.message.input_value() == "Keep me"
    assert chat.sent == []


async def test_a_completion_sends_the_bare_text_and_shows_the_reply_as_written(chat, fake):
    fake.says("\n- **not** a list")
    await chat.field("System prompt").fill("For chats only.")
    await chat.field("Completion").check()
    await chat.say("Once ")
    assert load_tokenizer().decode(fake.runner.jobs[0].prompt_ids) == "Once "
    assert await chat.texts.text_content() == "Once \n- **not** a list"


async def test_a_model_with_no_template_leads_to_raw_completion(ui):
    name = "openai-community/gpt2"
    with serve_fake(model=str(hub_folder(name))) as plain:
        plain.runner.script = load_tokenizer(name).encode(" upon a time")
        await ui.open(plain.url)
        await ui.field("Max tokens").fill("3")
        await ui.say("Once")
        await expect(ui.page.get_by_role("alert")).to_contain_text("has no chat template")
        await ui.button("Use raw completion").click()
        await expect(ui.texts).to_have_text("Once upon a time")
        await expect(ui.field("Completion")).to_be_checked()


async def test_regenerate_replaces_the_last_turn_and_clear_forgets_all(chat, fake):
    for text in ("first", "second"):
        fake.says(f"{text} reply")
        await chat.say(text)
    fake.says("another")
    await chat.button("Regenerate").click()
    await expect(chat.texts).to_have_text(["first reply", "another"])
    await chat.finish()
    assert chat.sent[2] == chat.sent[1]
    assert [m["content"] for m in chat.sent[2]["messages"]] == ["first", "first reply", "second"]
    await chat.button("Clear").click()
    await chat.button("Why is the sky blue?").click()
    await expect(chat.texts).to_have_text(["another"])
    assert chat.sent[3]["messages"] == [{"role": "user", "content": "Why is the sky blue?"}]


async def test_a_regenerate_that_fails_keeps_the_earlier_reply(chat, fake):
    fake.says("Keep me")
    await chat.say()
    await chat.field("Max tokens").fill("9000")
    await chat.button("Regenerate").click()
    await expect(chat.alerts).to_contain_text("does not fit the model’s context")
    await expect(chat.texts).to_have_text(["Keep me"])

    await chat.field("Max tokens").fill("20")
    fake.says("Half")
    fake.runner.script.append(TokenlineError("it broke"))
    await chat.button("Regenerate").click()
    await expect(chat.alerts).to_contain_text("it broke")
    await chat.reload()
    await expect(chat.texts).to_have_text(["Keep me"])
    await chat.say("More")
    assert chat.histories[-1] == ["Hi", "Keep me", "More"]


async def test_a_message_that_failed_can_be_edited_and_a_draft_is_not_lost(chat, fake):
    too_long = "word " * 3000
    await chat.say(too_long)
    await expect(chat.alerts).to_contain_text("does not fit")
    await chat.message.fill("draft")
    await chat.button("Edit").click()
    await expect(chat.message).to_have_value(f"{too_long}\n\ndraft")
    await chat.button("Undo").click()
    await expect(chat.message).to_have_value("draft")
    await chat.button("Edit").click()
    fake.says("Better")
    await chat.say("Short")
    await expect(chat.texts).to_have_text(["Better"])
    assert chat.histories[-1] == ["Short"]


async def test_clear_can_be_undone(chat, fake):
    fake.says("Hello")
    await chat.say()
    await chat.button("Clear").click()
    await expect(chat.replies).to_have_count(0)
    await chat.button("Undo").click()
    await chat.reload()
    await chat.say("More")
    assert chat.histories[-1] == ["Hi", "Hello", "More"]


async def test_a_second_click_on_send_or_stop_does_nothing(chat, fake):
    async def centre(name):
        box = await chat.button(name).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    fake.says("Whole")
    fake.runner.paused = True
    await chat.message.fill("Hi")
    await chat.page.mouse.dblclick(*await centre("Send"), delay=30)
    await asyncio.to_thread(eventually, lambda: fake.runner.running == 1)
    fake.runner.paused = False
    await chat.finish()
    await expect(chat.texts).to_have_text(["Whole"])

    fake.runner.paused = True
    await chat.start("Again")
    await chat.message.fill("A draft")
    stop = await centre("Stop")
    await chat.page.mouse.click(*stop)
    await chat.finish()
    await chat.page.mouse.click(*stop)
    await expect(chat.message).to_have_value("A draft")
    await expect(chat.replies).to_have_count(2)


@pytest.mark.parametrize("ui", [PHONE], indirect=True)
async def test_on_a_phone_enter_makes_a_new_line(chat):
    await chat.message.press_sequentially("a\nb")
    await expect(chat.message).to_have_attribute("enterkeyhint", "enter")
    await chat.button("Send").tap()
    await expect(chat.replies).to_contain_text("token")
    assert chat.histories == [["a\nb"]]


@pytest.fixture(scope="module")
def patient():
    """Its replies never come, and outlive their connection until someone sends DELETE."""
    with serve_fake(resume_seconds=3600) as running:
        running.runner.paused = True
        yield running


@pytest.mark.parametrize("way", ["Stop", "Escape", "Clear", "leaving"])
async def test_stopping_ends_the_work_on_the_server(ui, patient, way):
    await ui.open(patient.url)
    await ui.start()
    await expect(ui.page.locator(".figures")).to_be_empty()  # started, so no longer "waiting"
    await asyncio.to_thread(eventually, lambda: patient.runner.running == 1)
    if way == "leaving":
        await ui.reload()
    else:
        await (ui.message.press(way) if way == "Escape" else ui.button(way).click())
    await asyncio.to_thread(eventually, lambda: patient.runner.running == 0)
    await ui.finish()
    notes = await ui.page.locator(".figures").all_inner_texts()
    assert notes == ([] if way == "Clear" else ["stopped"])


async def test_speeds_are_worked_out_from_when_the_tokens_came(chat):
    figures = await chat.page.evaluate("""async () => {
      const { newReply } = await import("./chat/conversation.js");
      const { figuresOf } = await import("./chat/figures.js");
      const { Generation } = await import("./chat/generation.js");
      const { Stream } = await import("./chat/stream.js");
      let now = 1000;
      performance.now = () => now;
      Stream.prototype.events = async function* () {
        for (const [wait, token_ids] of [[250, [1]], [40, [2, 3]], [60, [4, 5]]]) {
          now += wait;
          yield { type: "delta", text: "", token_ids, finish_reason: "length" };
        }
      };
      const reply = newReply({}, { max_tokens: 5 }, []);
      await new Generation(reply, {}).run(() => {});
      return figuresOf({ ...reply, isRunning: false }).join(" · ");
    }""")
    assert figures == "250 ms to first token · 40 tokens/s · 5 tokens · reached Max tokens"


async def test_enter_does_not_send_while_an_input_method_composes(chat):
    session = await chat.page.context.new_cdp_session(chat.page)
    enter = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}
    await chat.message.focus()
    await session.send(
        "Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3}
    )
    await session.send("Input.dispatchKeyEvent", enter)
    await session.send("Input.insertText", {"text": "日本"})
    await session.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})  # Safari
    assert await chat.replies.count() == 0
    await chat.message.press("Enter")
    await chat.finish()
    assert [body["messages"][0]["content"] for body in chat.sent] == ["日本"]


async def test_it_works_by_keyboard_alone(chat):
    keyboard = chat.page.keyboard
    await expect(chat.message).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        await keyboard.press(key)
    await chat.finish()
    for key in ("Tab", "Tab", "Tab", "Enter"):  # past Clear and Edit, to Regenerate
        await keyboard.press(key)
    await chat.finish()
    await expect(chat.message).to_be_focused()
    assert [body["messages"][0]["content"] for body in chat.sent] == ["a\nb", "a\nb"]
    reached = []
    for _ in range(14):
        await keyboard.press("Shift+Tab")
        reached.append(await chat.page.locator(":focus").aria_snapshot())
    names = set(re.findall(r'"(.*?)"', "".join(reached)))
    assert names >= {"Copy as curl", "+ Compare", "Adapter of column 1", "Settings", "Tokens"}


async def test_columns_stream_at_once_and_a_new_one_takes_up_the_history(chat, fake):
    fake.says("Hello")
    await chat.say()
    for _ in range(2):
        await chat.button("+ Compare").click()
    fake.runner.paused = True
    await chat.start("More")
    await asyncio.to_thread(eventually, lambda: fake.runner.running == 3)
    fake.runner.paused = False
    await chat.finish()
    assert len({(await reply.bounding_box())["y"] for reply in (await chat.replies.all())[1:]}) == 1
    histories = [[m["content"] for m in body["messages"]] for body in chat.sent[1:]]
    assert histories == [["Hi", "Hello", "More"]] * 3
    await chat.button("Remove column 1").click()
    await chat.button("Regenerate").click()
    await expect(chat.replies).to_have_count(3)


async def test_a_reply_with_no_limit_says_that_it_filled_the_context(chat, fake):
    fake.says(" word" * 100)
    await chat.field("Max tokens").clear()
    await chat.say(" word" * 1980)
    await expect(chat.replies).to_contain_text("filled the context")
