"""Conversations that the browser keeps."""

import asyncio
import json
import random
import re

import pytest

from tests.playground.browser import expect
from tests.support.fake import eventually

pytestmark = pytest.mark.browser

# Upgrades the database as a later release would, or only reports what is in it.
OPEN_AS_VERSION_2 = """async () => {
  const { STORE_NAME } = await import("./chat/store.js");
  const resultOf = (r) => new Promise((resolve) => (r.onsuccess = () => resolve(r.result)));
  const database = await resultOf(indexedDB.open(STORE_NAME, 2));
  const headers = await resultOf(database.transaction("headers").objectStore("headers").getAll());
  database.close();
  return headers.map((header) => header.title);
}"""


@pytest.mark.parametrize("way", ["reloading", "going back", "the bare address"])
async def test_the_conversation_settings_columns_and_draft_come_back(ui, tuned, way):
    tuned.says("Hello")
    await ui.open(tuned.url)
    await ui.field("System prompt").fill("Be brief.")
    await ui.field("Max tokens").clear()
    await ui.button("+ Compare").click()
    await ui.field("Adapter of column 1").select_option("Blend…")
    await ui.field("Weight of part 2").first.fill("1.5")
    await ui.say()
    await ui.message.fill("A draft")
    await ui.saved()
    if way == "reloading":
        await ui.reload()
    else:
        await ui.page.goto(f"{tuned.url}/livez")
        await (ui.page.go_back() if way == "going back" else ui.open(tuned.url))
    await expect(ui.texts).to_have_text(["Hello", "Hello"])
    await expect(ui.message).to_have_value("A draft")
    await expect(ui.field("Adapter of column 2")).to_have_value("butler")
    await ui.button("Send").click()
    await expect(ui.texts).to_have_text(["Hello"] * 4)
    assert ui.histories[2:] == [["Be brief.", "Hi", "Hello", "A draft"]] * 2
    assert [body["adapter"] for body in ui.sent[2:]] == [{"butler": 0.5, "pirate": 1.5}, "butler"]
    assert "max_tokens" not in ui.sent[2]


async def test_conversations_are_listed_renamed_and_deleted(chat, fake):
    for text in ("one", "two"):
        fake.says(f"Reply {text}")
        await chat.say(text)
        await chat.button("+ New conversation").click()
    await expect(chat.titles).to_have_text(["two", "one"])
    await chat.menu("one", "Rename")
    await chat.field("Name").fill("<b>First</b>")
    await chat.field("Name").press("Enter")
    await expect(chat.titles).to_have_text(["<b>First</b>", "two"])
    await chat.titles.first.click()
    await expect(chat.texts).to_have_text(["Reply one"])
    await chat.menu("First", "Delete")
    await expect(chat.titles).to_have_text(["two"])
    await expect(chat.replies).to_have_count(0)
    await chat.button("Undo").click()
    await chat.menu("two", "Delete")
    await expect(chat.notice).to_contain_text("“two” was deleted")
    await chat.reload()
    await expect(chat.titles).to_have_text(["<b>First</b>"])
    await expect(chat.texts).to_have_text(["Reply one"])


async def test_an_export_has_a_version_and_the_exact_text(chat, fake):
    fake.says("**你好**\n")
    await chat.say("a/b")
    async with chat.page.expect_download() as started:
        await chat.menu("a/b", "Export")
    download = await started.value
    exported = json.loads((await download.path()).read_bytes())
    assert download.suggested_filename == "a_b.json"
    assert (exported["format"], exported["version"]) == ("tokenline-conversation", 1)
    [turn] = exported["turns"]
    assert turn["message"] == {"text": "a/b", "images": []}
    assert [(r["text"], r["finish_reason"]) for r in turn["replies"]] == [("**你好**\n", "stop")]


async def test_each_mode_keeps_its_conversation(chat, fake):
    fake.says(" reply")
    await chat.say("Chat")
    await chat.field("Completion").click()
    await chat.say("Text")
    await chat.field("Chat").click()
    await expect(chat.page.locator(".said")).to_have_text("Chat")
    await chat.field("Completion").click()
    await expect(chat.texts).to_have_text("Text reply")


async def test_a_reply_goes_on_while_another_conversation_is_open(chat, fake):
    fake.says("Late")
    fake.runner.paused = True
    await chat.start()
    await asyncio.to_thread(eventually, lambda: fake.runner.running == 1)
    await chat.button("+ New conversation").click()
    await expect(chat.button("Send")).to_be_enabled()
    fake.runner.paused = False
    await chat.titles.click()
    await expect(chat.texts).to_have_text("Late")


async def test_a_reload_in_mid_stream_keeps_what_had_come(chat, fake):
    stored_deltas = """async () => {
      const { read } = await import("./chat/store.js");
      return (await read(location.hash.slice(1)))?.turns[0]?.replies[0].deltas.length;
    }"""
    fake.says("word " * 500)
    fake.runner.delay = 0.2
    await chat.start()
    while not await chat.page.evaluate(stored_deltas):
        await asyncio.sleep(0.1)
    await chat.reload()
    await expect(chat.texts).to_contain_text("word")
    await expect(chat.replies).to_contain_text("stopped")
    await chat.finish()


async def test_a_reload_during_regenerate_brings_back_the_earlier_reply(chat, fake):
    fake.says("Keep me")
    await chat.say()
    fake.runner.paused = True
    await chat.button("Regenerate").click()
    await expect(chat.texts).to_have_text("")
    await chat.reload()
    await expect(chat.texts).to_have_text("Keep me")


async def test_an_idle_tab_follows_the_other(chat, second_tab, fake):
    await chat.say("one")
    await chat.saved()
    await second_tab.open(fake.url)
    await second_tab.say("two")
    await expect(chat.page.locator(".said")).to_have_text(["one", "two"])
    await second_tab.menu("one", "Delete")
    await expect(chat.titles).to_have_count(0)
    await expect(chat.replies).to_have_count(0)


async def test_two_tabs_that_change_one_conversation_both_keep_their_work(chat, second_tab, fake):
    await chat.say("one")
    await chat.saved()
    # This tab never hears of the other's saves, as when both write at the same moment.
    await second_tab.page.add_init_script(
        "Object.defineProperty(BroadcastChannel.prototype, 'onmessage', { set() {} })"
    )
    await second_tab.open(fake.url)
    await chat.say("from the first")
    await chat.saved()
    await second_tab.say("from the second")
    await expect(second_tab.notice).to_contain_text("now a copy")
    for tab, text in ((chat, "from the first"), (second_tab, "from the second")):
        await tab.reload()
        await expect(tab.page.locator(".said")).to_have_text(["one", text])
    assert sorted(await chat.titles.all_inner_texts()) == ["one", "one (copy)"]


async def test_a_full_store_is_reported_and_saving_goes_on_once_there_is_room(ui, fake):
    session = await ui.page.context.new_cdp_session(ui.page)
    await session.send("Storage.overrideQuotaForOrigin", {"origin": fake.url, "quotaSize": 300_000})
    await ui.open(fake.url)
    await ui.say("small")
    await ui.button("+ New conversation").click()
    await ui.message.fill("large " + random.Random(0).randbytes(200_000).hex())
    await expect(ui.alerts).to_contain_text("storage is full")
    await ui.titles.filter(has_text="small").click()
    await ui.titles.filter(has_text="large").click()  # it is still there, in memory
    await expect(ui.message).to_have_value(re.compile("^large "))
    await session.send("Storage.overrideQuotaForOrigin", {"origin": fake.url})
    await ui.menu("small", "Delete")
    await expect(ui.alerts).to_have_count(0)
    await ui.reload()
    await expect(ui.message).to_have_value(re.compile("^large "))


async def test_a_newer_format_is_left_alone_and_the_page_still_chats(chat, fake):
    await chat.say("before")
    await chat.saved()
    assert await chat.page.evaluate(OPEN_AS_VERSION_2) == ["before"]
    await chat.reload()
    await expect(chat.alerts).to_contain_text("A newer playground")
    fake.says("Hello")
    await chat.say("after")
    await expect(chat.texts).to_have_text(["Hello"])
    await chat.saved()
    assert await chat.page.evaluate(OPEN_AS_VERSION_2) == ["before"]


async def test_where_storage_is_blocked_the_page_says_so_and_still_chats(ui, fake):
    await ui.page.add_init_script(
        "indexedDB.open = () => { throw new DOMException('denied', 'SecurityError'); }"
    )
    await ui.open(fake.url)
    await ui.say()
    await expect(ui.replies).to_contain_text("tokens")
    await expect(ui.alerts).to_contain_text("does not let the page save")
