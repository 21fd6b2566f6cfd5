"""What a reply looks like."""

import itertools

import pytest

from tests.playground.browser import LANDSCAPE, PHONE, expect
from tests.support.fake import serve_fake
from tests.support.models import load_tokenizer

pytestmark = pytest.mark.browser

HTML = '<script>window.ran = 1</script><img src="x" onerror="window.ran = 1">'
CHINESE = "你好，世界！👩‍👩‍👧 𠮷野家🍜\u2028再见🙂"
MARKDOWN = """## Steps

Use `a < b`, **bold** and *slant*; 2*3*4 stays.
Same paragraph.

3. one
   - inner
   - next

4. two
   ```sh
   ls *.py
   ```
- dash

````python
def f():

    return "```"
```
````
---
[link](javascript:x) end"""
# Elements as nested lists, without the spans and captions that only carry text.
OUTLINE = """root => {
  const outline = (node) => [...node.childNodes].flatMap((child) => {
    if (!child.localName) return child.data ? [child.data] : [];
    if (child.localName === "figcaption") return [];
    if (child.localName === "pre") return [child.textContent];
    if (child.localName === "span") return outline(child);
    return [[child.localName + (child.value || ""), ...outline(child)]];
  });
  return outline(root);
}"""
# Gives the pieces to the renderer, and counts the characters that it puts on the page.
RENDER = """async ([root, pieces]) => {
  const { Markdown } = await import("./chat/markdown.js");
  root.replaceChildren();
  const markdown = new Markdown(root);
  const changes = new MutationObserver(() => {});
  changes.observe(root, { childList: true, subtree: true });
  let written = 0;
  for (const piece of [...pieces, null]) {
    piece === null ? markdown.flush() : markdown.append(piece);
    for (const { addedNodes } of changes.takeRecords()) {
      for (const node of addedNodes) written += node.textContent.length;
    }
  }
  return written;
}"""


async def render(ui, pieces):
    root = await ui.page.locator("#turns").element_handle()
    written = await ui.page.evaluate(RENDER, [root, list(pieces)])
    return await root.evaluate(OUTLINE), written


async def test_html_is_shown_as_text_wherever_it_stands(chat, fake):
    fake.says(f"{HTML}\n- {HTML}\n```{HTML}\n{HTML}\n```\n`{HTML}` **{HTML}**")
    await chat.button("Tokens").click()
    await chat.say(HTML)
    assert (await chat.page.locator(".chips").inner_text()).count(HTML) == 6
    await chat.button("Tokens").click()
    assert (await chat.texts.inner_text()).count(HTML) == 6
    assert await chat.page.locator(".said").inner_text() == HTML
    await chat.field("Completion").check()
    await chat.say(HTML)
    assert (await chat.texts.inner_text()).count(HTML) == 7
    assert await chat.page.locator("main :is(script, img)").count() == 0
    assert await chat.page.evaluate("window.ran") is None


async def test_chinese_with_emoji_is_shown_whole(chat, fake):
    fake.says(CHINESE)
    await chat.say("你好")
    assert await chat.texts.text_content() == CHINESE
    assert await chat.page.get_by_role("alert").count() == 0


async def test_lists_and_code_are_rendered_the_same_however_the_text_is_cut(chat, fake):
    inline = ["Use ", ["code", "a < b"], ", ", ["strong", "bold"], " and ", ["em", "slant"]]
    expected = [
        ["h5", "Steps"],
        ["p", *inline, "; 2*3*4 stays.", "\n", "Same paragraph."],
        [
            "ol",
            ["li3", ["p", "one"], ["ul", ["li", "inner"], ["li", "next"]]],
            ["li4", ["p", "two"], ["figure", "ls *.py"]],
        ],
        ["ul", ["li", "dash"]],
        ["figure", 'def f():\n\n    return "```"\n```'],
        ["hr"],
        ["p", "[link](javascript:x) end"],
    ]
    fake.says(MARKDOWN)
    await chat.say()
    assert await chat.texts.evaluate(OUTLINE) == expected
    assert await chat.copy("Copy code") == expected[4][1]
    assert await chat.copy("Copy text") == MARKDOWN
    for pieces in ([MARKDOWN], MARKDOWN, MARKDOWN.replace("\n", "\r\n")):
        assert (await render(chat, pieces))[0] == expected


async def test_stars_and_signs_that_are_not_markup_are_all_kept(chat, fake):
    texts = [
        "(a+b)*(c+d)*(e+f)",
        "rm *.txt and ls .*",
        "x**2 + y**2 and 2**3**4",
        "def f(*args, **kwargs): return a*b*c",
        "src/**/*.py or **/a/** in __init__.py with snake_case_name",
        r"\(x\) on \\server and &amp; and f[i](x)",
        "[1]: https://example.com/a%20b",
        "| a |\n|---|\n| b | one cell too many |",
    ]
    fake.says("\n\n".join(texts))
    await chat.say()
    assert await chat.texts.locator("> *").all_text_contents() == texts


async def test_emphasis_works_beside_punctuation_and_in_chinese(chat):
    outline, _ = await render(chat, ["**Note:** (*a*), ***b***, _c_ 这是**重点**内容"])
    assert outline == [
        [
            *("p", ["strong", "Note:"], " (", ["em", "a"], "), ", ["em", ["strong", "b"]]),
            *(", ", ["em", "c"], " 这是", ["strong", "重点"], "内容"),
        ]
    ]


async def test_tables_and_links_are_drawn_and_nothing_is_fetched(chat, fake):
    image = f"{fake.url}/picture.png"
    fake.says(f"| a | b |\n|---|--:|\n| `x` | 2 |\n\n[docs]({fake.url}/docs) ![cat]({image})")
    await chat.say()
    assert await chat.texts.get_by_role("row").all_inner_texts() == ["a\tb", "x\t2"]
    await expect(chat.texts.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    links = await chat.texts.get_by_role("link").evaluate_all(
        "links => links.map((a) => [a.text, a.href, a.target, a.rel])"
    )
    assert links == [
        ["docs", f"{fake.url}/docs", "_blank", "noopener noreferrer"],
        ["cat", image, "_blank", "noopener noreferrer"],
    ]
    assert image not in [request.url for request in chat.requests]


async def test_the_raw_view_shows_exactly_what_was_written(chat, fake):
    fake.says(MARKDOWN)
    await chat.say()
    await chat.button("Raw").click()
    await expect(chat.texts).to_be_hidden()
    assert await chat.replies.locator(".raw").inner_text() == MARKDOWN
    await chat.button("Raw").click()
    await expect(chat.texts).to_be_visible()


@pytest.mark.parametrize(
    ("opening", "piece"), [("", "word "), ("", "line\n"), ("", "- item\n"), ("```\n", "code\n")]
)
async def test_twice_the_text_is_about_twice_the_drawing(chat, opening, piece):
    _, short = await render(chat, [opening, *[piece] * 1000])
    _, long = await render(chat, [opening, *[piece] * 2000])
    assert short < long < 2.5 * short  # redrawing it all each time would take four times as much


async def test_the_token_view_shows_boundaries_offsets_and_alternatives(chat, fake):
    words = ["Hello", " big", " world"]
    fake.says("".join(words))
    await chat.button("Tokens").click()
    await chat.field("Alternatives per token").fill("2")
    await chat.say()
    chips, details = chat.page.locator(".chips"), chat.page.locator(".details")
    assert await chips.locator("span").all_text_contents() == [*words, ""]
    offsets = itertools.accumulate(map(len, words), initial=0)
    for word, token, offset in zip(words, fake.runner.script, offsets, strict=False):
        await expect(details).to_contain_text(f"offset {offset} · ids [{token}]")
        other = load_tokenizer().decode([token + 1])
        rows = await details.get_by_role("row").all_text_contents()
        assert rows == [f'"{word}"60.7%', f'"{other}"22.3%']  # e to the -0.5 and -1.5
        await chips.press("ArrowRight")
    await chips.get_by_text("big").click()
    await expect(details).to_contain_text("offset 5")


async def test_a_click_holds_a_token_until_it_is_clicked_again(chat, fake):
    fake.says("Hello big world")
    await chat.button("Tokens").click()
    await chat.say()
    chip, details = chat.page.locator(".chips").get_by_text, chat.page.locator(".details")
    await chip("big").click()
    await chip("world").hover()
    assert "offset 5" in await details.inner_text()
    await chip("big").click()
    await chip("world").hover()
    assert "offset 9" in await details.inner_text()


async def test_parts_of_a_character_show_their_bytes(chat, fake):
    fake.says(" 鑫")
    await chat.button("Tokens").click()
    await chat.say()
    assert len(fake.runner.script) > 1
    spelled = []
    for chip in (await chat.page.locator(".chips span").all())[: len(fake.runner.script)]:
        await chip.click()
        spelled.append(await chat.page.locator(".details tr[aria-current] th").inner_text())
    assert bytes.fromhex("".join(part.strip("<>") for part in spelled)) == " 鑫".encode()
    assert await chat.page.locator(".chips").text_content() == "".join(spelled[:-1]) + "鑫"
    assert "\ufffd" not in await chat.replies.inner_text()


async def test_the_legend_has_the_colour_of_the_tokens_that_it_describes(chat):
    await chat.button("Tokens").click()
    await chat.say()  # each token has a probability of 61%
    colour = "node => getComputedStyle(node).backgroundColor"
    of_token = await chat.page.locator(".chips span").first.evaluate(colour)
    keys = await chat.page.locator(".legend span").all()
    colours = {await key.evaluate(colour): await key.inner_text() for key in keys}
    assert len(colours) == 4
    assert colours[of_token] == "50% or more"


@pytest.mark.parametrize("ui", [LANDSCAPE], indirect=True)
@pytest.mark.parametrize("num_columns", [1, 3])
async def test_on_a_short_screen_the_details_do_not_cover_the_tokens(chat, fake, num_columns):
    fake.says("word " * 150)
    for _ in range(num_columns - 1):
        await chat.button("+ Compare").tap()
    await chat.button("Tokens").tap()
    await chat.say()
    await chat.page.locator(".chips span").nth(30).tap()
    chips = await chat.page.locator(".chips").first.bounding_box()
    details = await chat.page.locator(".details").first.bounding_box()
    if num_columns == 1:
        assert details["x"] >= chips["x"] + chips["width"]
        await expect(chat.page.locator(".details")).to_be_in_viewport(ratio=0.5)
    else:
        assert details["y"] >= chips["y"] + chips["height"]
    assert (await chat.page.locator("#scroller").bounding_box())["height"] > 390 / 2


async def test_probabilities_are_asked_for_only_while_they_are_shown(chat):
    await chat.say()
    await chat.button("Tokens").click()
    await expect(chat.page.locator(".details")).to_contain_text("regenerate")
    await chat.button("Regenerate").click()
    await expect(chat.page.locator(".details")).to_contain_text("60.7%")
    assert [body.get("logprobs") for body in chat.sent] == [None, 5]


async def test_reasoning_is_shown_apart_and_left_out_of_the_history(ui, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}<think>")
    with serve_fake(chat_template=template) as thinker:
        thinker.says("Two and two.</think>Four.")
        await ui.open(thinker.url)
        await ui.say()
        assert await ui.page.locator(".reasoning p").inner_text() == "Two and two."
        assert await ui.texts.inner_text() == "Four."
        await ui.say()
    assert ui.sent[1]["messages"][1] == {"role": "assistant", "content": "Four."}


async def test_the_view_follows_a_reply_until_the_reader_scrolls_up(chat, fake):
    fake.says("line\n" * 100)
    await chat.say()
    await expect(chat.button("Copy as curl")).to_be_in_viewport()
    fake.runner.paused = True
    await chat.start()
    await expect(chat.replies.last).to_be_in_viewport()
    await chat.page.get_by_role("region", name="Conversation").press("Home")
    await expect(chat.page.locator(".said").first).to_be_in_viewport(ratio=1)
    fake.runner.paused = False
    await chat.finish()
    await chat.page.evaluate("new Promise(r => requestAnimationFrame(() => setTimeout(r)))")
    await expect(chat.page.locator(".said").first).to_be_in_viewport()


@pytest.mark.parametrize("ui", [PHONE], indirect=True)
async def test_three_columns_and_the_settings_fit_a_phone(chat, fake):
    fake.says(f"{'x' * 200}\n```\n{'wide ' * 40}\n```")
    for _ in range(2):
        await chat.button("+ Compare").tap()
    await chat.say("y" * 200)
    boxes = [await reply.bounding_box() for reply in await chat.replies.all()]
    assert len(boxes) == 3
    assert all(box["width"] > 300 and box["x"] + box["width"] <= 360 for box in boxes)
    for picker in await chat.page.get_by_label("Adapter of column").all():
        assert (await picker.bounding_box())["width"] > 120  # enough for "Base model"
    for part in ("html", "#scroller", "#pickers"):
        assert await chat.page.locator(part).evaluate("node => node.scrollWidth") <= 360
    await expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    await chat.button("Settings").tap()
    await expect(chat.field("Temperature")).to_be_in_viewport(ratio=1)


async def test_the_colours_follow_the_system(chat):
    async def brightness(name):
        colour = await chat.page.evaluate(f"getComputedStyle(document.body).{name}")
        return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3

    assert await brightness("color") < 60 < 200 < await brightness("backgroundColor")
    await chat.page.emulate_media(color_scheme="dark")
    assert await brightness("backgroundColor") < 60 < 200 < await brightness("color")
