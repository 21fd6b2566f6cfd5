"""Attaching images."""

import asyncio
import base64
import io
import json
import random
import subprocess

import PIL.Image
import pytest

from tests.api.images.conftest import LIMITS, SeeingRunner
from tests.playground.browser import expect
from tests.support.fake import serve_fake
from tests.support.pictures import smol_vlm_without_weights

pytestmark = pytest.mark.browser


def picture(name, image):
    file = io.BytesIO()
    image.save(file, kind := name.rpartition(".")[2])
    return {"name": name, "mimeType": f"image/{kind}", "buffer": file.getvalue()}


def square(colour):
    return picture(f"{colour}.png", PIL.Image.new("RGB", (8, 8), colour))


def noise(name, height):
    """It cannot be compressed: as a PNG it takes 300 bytes for each row."""
    pixels = random.Random(0).randbytes(300 * height)
    return picture(name, PIL.Image.frombytes("RGB", (100, height), pixels))


async def attach(ui, *files):
    async with ui.page.expect_file_chooser() as opened:
        await ui.button("Attach an image").click()
    await (await opened.value).set_files(files)


@pytest.fixture(scope="module")
def seer():
    with serve_fake(SeeingRunner(), model=str(smol_vlm_without_weights()), **LIMITS) as server:
        yield server


@pytest.fixture
async def viewer(ui, seer):
    """The playground, open on a scripted model that reads images."""
    seer.runner.reset()
    await ui.open(seer.url)
    await ui.field("Max tokens").fill("3")
    return ui


async def test_images_reach_the_model_unchanged_and_outlive_a_reload(viewer, seer):
    await attach(viewer, square("red"), square("lime"), square("blue"))
    await viewer.button("Remove lime.png").click()
    await viewer.reload()
    await viewer.say("What colours?")
    await viewer.reload()
    await expect(viewer.page.locator(".turn img").first).to_have_js_property("naturalWidth", 8)
    await viewer.say("Sure?")
    assert len(seer.runner.jobs) == 2
    assert seer.runner.colours == [(255, 0, 0), (0, 0, 255)]
    url = "data:image/png;base64," + base64.b64encode(square("red")["buffer"]).decode()
    first, _, text = viewer.histories[-1][0]
    assert (first["image_url"]["url"], text["text"]) == (url, "What colours?")
    async with viewer.page.expect_download() as started:
        await viewer.menu("What colours?", "Export")
    exported = json.loads((await (await started.value).path()).read_bytes())
    assert exported["turns"][0]["message"]["images"][0] == {"name": "red.png", "url": url}


@pytest.mark.parametrize("way", ["paste", "drop"])
async def test_an_image_can_be_pasted_or_dropped_and_sent_with_no_text(viewer, seer, way):
    await viewer.message.evaluate(
        """(box, [way, bytes]) => {
          const data = new DataTransfer();
          data.items.add(new File([Uint8Array.from(bytes)], "a.png", { type: "image/png" }));
          box.dispatchEvent(way === "paste"
            ? new ClipboardEvent(way, { clipboardData: data })
            : new DragEvent(way, { dataTransfer: data, bubbles: true }));
          box.form.requestSubmit();
        }""",
        [way, list(square("red")["buffer"])],
    )
    await expect(viewer.replies).to_contain_text("to first token")
    assert seer.runner.colours == [(255, 0, 0)]


@pytest.mark.parametrize(
    "file",
    [
        picture("tall.png", PIL.Image.new("RGB", (700, 1600), "red")),
        picture("other.bmp", PIL.Image.new("RGB", (8, 8), "red")),
        noise("heavy.png", 1200),
    ],
    ids=["pixels", "format", "bytes"],
)
async def test_an_image_that_the_server_would_refuse_is_converted(viewer, seer, file):
    await attach(viewer, file)
    await expect(viewer.notice).to_contain_text(f"{file['name']} was converted")
    await viewer.say()
    [sent] = [prepared.image.decode() for prepared in seer.runner.jobs[0].images]
    original = PIL.Image.open(io.BytesIO(file["buffer"]))
    assert sent.width / sent.height == pytest.approx(original.width / original.height, rel=0.01)


async def test_files_that_cannot_be_attached_are_named_with_the_reason(viewer):
    await attach(viewer, {"name": "notes.png", "mimeType": "image/png", "buffer": b"text"})
    await expect(viewer.notice).to_contain_text("notes.png was not attached. It is not an image")
    await attach(viewer, noise("first.png", 980), noise("second.png", 980))
    await expect(viewer.notice).to_contain_text("second.png was not attached. The images of one")
    await viewer.say()
    await attach(viewer, *map(square, ["red", "lime", "blue", "black"]))
    await expect(viewer.notice).to_contain_text("black.png was not attached")
    await expect(viewer.notice).to_contain_text("no more than 4")
    await expect(viewer.page.locator("#attachments img")).to_have_count(3)


async def test_the_curl_snippet_carries_an_image_too_large_for_an_argument(viewer, seer):
    await attach(viewer, noise("large.png", 600))
    await viewer.say("$HOME")
    script = await viewer.copy("Copy as curl")
    await asyncio.to_thread(subprocess.check_output, ["sh"], input=script, text=True)
    ours, curls = seer.runner.jobs
    assert curls.prompt_ids == ours.prompt_ids
    assert curls.images[0].image.decode().size == (100, 600)


async def test_a_model_that_reads_only_text_offers_no_attachment(chat):
    await expect(chat.button("Attach an image")).to_be_hidden()
