"""The page against cut streams, errors, keys and proxies."""

import asyncio
import json
import os
import subprocess
import sys

import httpx
import pytest

from tests.playground.browser import PLAIN_HOST, expect
from tests.support.fake import serve_fake
from tests.support.proxy import cutting_proxy
from tokenline.errors import TokenlineError

pytestmark = pytest.mark.browser

KEY = "sésame-鍵"
AWKWARD = "It's \"$HOME\" `id` $(id) \\n \\ !! {x} '''\n你好🙂"
START = {"type": "start", "seq": 0, "id": "gen-1"}


def delta(seq, offset, text):
    return {"type": "delta", "seq": seq, "offset": offset, "text": text, "token_ids": [1]}


def lines(*events):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


async def test_a_dropped_stream_is_resumed_with_nothing_lost_or_repeated(ui, fake):
    text = "".join(f"{number}号🙂" for number in range(40))
    fake.says(text)
    fake.runner.delay = 0.003
    with cutting_proxy(fake.url, [3000, 3501] * 50) as proxy:

        async def load_whole(route):  # only the stream is to be cut
            url = route.request.url.replace(proxy.url, fake.url)
            await route.fulfill(response=await route.fetch(url=url, headers={"Origin": fake.url}))

        await ui.page.route(lambda url: "/v1/stream" not in url, load_whole)
        await ui.open(proxy.url)
        await ui.say()
    assert proxy.cuts
    assert any("?after=" in request.url for request in ui.requests)
    assert await ui.texts.text_content() == text
    assert await ui.page.get_by_role("alert").count() == 0


async def test_reconnecting_is_said_in_a_band_of_its_own_until_the_stream_is_back(chat):
    resumes = asyncio.Queue()
    await chat.page.route("**/v1/stream", lambda r: r.fulfill(body=lines(START, delta(1, 0, "a"))))
    await chat.page.route("**/v1/stream/gen-1?*", resumes.put)
    await chat.start()
    band = chat.replies.get_by_role("status")
    await expect(band).to_have_text("The connection dropped. Reconnecting…")
    await expect(band).to_have_css("font-weight", "600")
    await expect(band).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    await (await resumes.get()).fulfill(body=lines(delta(2, 1, "b"), {"type": "done", "seq": 3}))
    await chat.finish()
    await expect(band).to_be_hidden()
    await expect(chat.texts).to_have_text("ab")


async def test_after_a_failed_first_load_the_page_recovers_by_itself(ui, tuned):
    await ui.page.route("**/v1/models", lambda route: route.abort())
    await ui.page.goto(tuned.url)
    await expect(ui.alerts).to_contain_text("cannot be reached")
    options = ui.field("Adapter of column 1").locator("option")
    await expect(options).to_have_text(["Base model", "The adapters have not loaded yet"])
    await ui.page.unroute("**/v1/models")
    await expect(options).to_have_text(["Base model", "butler", "pirate", "Blend…"])
    await expect(ui.alerts).to_have_count(0)


async def test_only_models_that_generate_are_offered(ui, fake):
    [base] = httpx.get(f"{fake.url}/v1/models").json()["data"]
    embedder = base | {"id": "embedder", "task": "embed"}
    models = [embedder, embedder | {"id": "legal", "parent": "embedder"}]
    await ui.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    await ui.page.goto(fake.url)
    await expect(ui.alerts).to_contain_text("no model that writes text")
    models += [base, base | {"id": "poet", "parent": base["id"]}]
    await expect(ui.page.locator("#model")).to_have_text(base["id"])
    options = ui.field("Adapter of column 1").locator("option")
    await expect(options).to_have_text(["Base model", "poet", "Blend…"])


async def test_lines_are_whole_wherever_the_bytes_are_cut(chat):
    whole = ["你好🙂", "a\u2028b\u0085c\rd", "end"]
    found = await chat.page.evaluate(
        """async (text) => {
          const { readLines } = await import("./chat/stream.js");
          const start = (sink) => {
            for (const byte of new TextEncoder().encode(text)) sink.enqueue(Uint8Array.of(byte));
            sink.close();
          };
          return Array.fromAsync(readLines(new ReadableStream({ start }), () => {}));
        }""",
        "\n".join([*whole, "unfinished"]),
    )
    assert found == whole


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (lines(delta(3, 1, "b")), "event 2 was due, not 3"),
        (lines(delta(1, 1, "b")), "event 2 was due, not 1"),
        (lines(delta(2, 2, "b")), "offset 1 was due, not 2"),
        ("<html>\n", "not JSON"),
        ("", "no longer has the rest"),  # cut, and the server does not know the id
    ],
)
async def test_a_reply_that_is_not_whole_says_so(chat, last, words):
    body = lines(START, {"type": "ping"}, delta(1, 0, "🙂")) + last
    await chat.page.route("**/v1/stream", lambda route: route.fulfill(body=body))
    await chat.say()
    await expect(chat.page.get_by_role("alert")).to_contain_text(words)
    assert await chat.texts.text_content() == "🙂"


async def test_errors_are_told_in_plain_words_and_the_chat_goes_on(chat, fake):
    alert = chat.page.get_by_role("alert").last
    await chat.say("word " * 3000)
    await expect(alert).to_contain_text("does not fit the model’s context")
    await expect(alert).to_contain_text("2048")

    fake.says("Half a")
    fake.runner.script.append(TokenlineError("out of <b>memory</b>"))
    await chat.say()
    await expect(alert).to_contain_text("The server failed while writing this reply.out of <b>")
    assert await chat.texts.last.inner_text() == "Half a"

    await chat.page.route("**/v1/stream", lambda r: r.fulfill(status=502, body="<h1>"), times=1)
    await chat.say()
    await expect(alert).to_contain_text("HTTP 502")
    await chat.page.route("**/v1/stream", lambda route: route.abort(), times=1)
    await chat.say()
    await expect(alert).to_contain_text("cannot be reached")

    fake.says("Whole")
    await chat.say("Again")
    assert await chat.texts.last.inner_text() == "Whole"
    assert [m["content"] for m in chat.sent[-1]["messages"]] == ["Hi", "Half a", "Again"]


async def test_the_key_is_asked_for_and_kept_by_this_tab_alone(ui):
    with serve_fake(api_key=KEY) as locked:
        assert httpx.get(f"{locked.url}/chat/completions").status_code == 401
        locked.says("Welcome")
        await ui.page.goto(locked.url)
        await ui.field("API key").fill("wrong")
        await ui.field("API key").press("Enter")
        await expect(ui.page.get_by_role("dialog")).to_contain_text("not accepted")
        await ui.page.keyboard.press("Escape")
        await ui.start()  # asks again, and then sends what was written
        await ui.field("API key").fill(f" {KEY} ")
        await ui.button("Continue").click()
        await expect(ui.texts).to_have_text("Welcome")
        await ui.finish()
        await ui.reload()
        await ui.say()
        assert await ui.texts.all_inner_texts() == ["Welcome"] * 2
        assert KEY[-1] not in str(await ui.page.context.storage_state(indexed_db=True))
        assert await ui.page.context.cookies() == []


@pytest.mark.parametrize("key", [None, "open-sesame"])
async def test_the_copied_snippets_make_the_same_request_and_hold_no_key(ui, key):
    async def run(*command):
        environment = os.environ | {"TOKENLINE_API_KEY": key or ""}
        return await asyncio.to_thread(subprocess.check_output, command, env=environment, text=True)

    with serve_fake(api_key=key) as served:
        served.says("好的🙂")
        await ui.page.goto(served.url)
        if key:
            await ui.field("API key").fill(key)
            await ui.button("Continue").click()
        await expect(ui.page.locator("#model")).not_to_be_empty()
        await ui.field("Stop strings").fill("'\n\\n\\n")
        await ui.field("Min p").fill("1e-7")
        await ui.say(AWKWARD)
        curl, python = await ui.copy("Copy as curl"), await ui.copy("Copy as Python")
        assert "open-sesame" not in curl + python
        events = map(json.loads, (await run("sh", "-c", curl)).splitlines())
        assert "".join(event.get("text", "") for event in events) == "好的🙂"
        assert await run(sys.executable, "-c", python) == "好的🙂"
        jobs = [(job.prompt_ids, job.sampling, job.max_tokens) for job in served.runner.jobs]
        assert jobs == [jobs[0]] * 3


async def test_a_page_whose_scripts_are_refused_says_why(ui, fake):
    await ui.page.route("**/app.js", lambda route: route.fulfill(status=403), times=1)
    await ui.page.goto(fake.url)
    await expect(ui.page.get_by_text("pass on the Host header")).to_be_visible()
    await ui.open(fake.url)
    assert await ui.page.get_by_text("pass on the Host header").count() == 0


async def test_it_works_on_plain_http_behind_a_path_prefix(ui, fake):
    origin = fake.url.replace("127.0.0.1", PLAIN_HOST)
    root = f"{origin}/team/llm"
    await ui.page.route(
        f"{root}/**", lambda route: route.continue_(url=route.request.url.replace(root, origin))
    )
    fake.says("Hello")
    await ui.open(root)
    await ui.say()
    assert await ui.texts.inner_text() == "Hello"
    assert await ui.page.evaluate("navigator.clipboard") is None
    assert f"'{root}/v1/stream'" in await ui.copy("Copy as curl")
