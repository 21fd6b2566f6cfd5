"""SmolVLM-256M-Instruct through a real server and the real clients, against transformers."""

import json

import PIL.Image
import PIL.ImageDraw
import pytest
import transformers

from tests.support.models import hub_folder
from tests.support.multimodal import load_whole
from tests.support.pictures import (
    SMOL_VLM,
    chat_part,
    from_user,
    messages_block,
    responses_part,
    saved,
    text_part,
)
from tests.support.sdk import anthropic_sdk, sdk
from tests.support.server import joined, serve

pytestmark = pytest.mark.slow

QUESTION = "What word is written here?"
MAX_TOKENS = 10


def sign(word):
    picture = PIL.Image.new("RGB", (400, 200), "white")
    PIL.ImageDraw.Draw(picture).text((200, 100), word, "black", anchor="mm", font_size=90)
    return picture


SIGNS = {word: sign(word) for word in ("HELLO", "TIGER")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model, set to cut a sign into two tiles and not eight, for speed."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in hub_folder(SMOL_VLM).iterdir():
        if file.name == "preprocessor_config.json":
            config = json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}
            (folder / file.name).write_text(json.dumps(config))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """By word: the number of the prompt's tokens, and transformers' greedy text."""
    processor, model = transformers.AutoProcessor.from_pretrained(folder), load_whole(folder)

    def answer(picture):
        inputs = processor.apply_chat_template(
            from_user({"type": "image", "image": picture}, text_part(QUESTION)),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        (ids,) = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        length = inputs["input_ids"].shape[1]
        return length, processor.decode(ids[length:], skip_special_tokens=True)

    return {word: answer(picture) for word, picture in SIGNS.items()}


@pytest.fixture(scope="module")
def server(folder, backend):
    settings = {"dtype": "float32", "max_model_len": 1024, "kv_cache_bytes": "256MiB"}
    with serve(model=folder, backend=backend, **settings) as running:
        yield running


def chat(server, messages):
    create = sdk(server).chat.completions.create
    return create(model="", messages=messages, temperature=0, max_tokens=MAX_TOKENS)


def question(file, part=chat_part):
    return from_user(part(file), text_part(QUESTION))


@pytest.mark.parametrize("word", SIGNS)
def test_each_dialect_gives_the_greedy_text_of_transformers(expected, server, word):
    file, (num_tokens, text) = saved(SIGNS[word]), expected[word]
    assert word in text.upper()  # so the two images, under one prompt, have different answers
    reply = chat(server, question(file))
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (num_tokens, text)
    events = server.stream(messages=question(file), temperature=0, max_tokens=MAX_TOKENS)
    assert joined(events) == text
    response = sdk(server).responses.create(
        input=question(file, responses_part), temperature=0, max_output_tokens=MAX_TOKENS
    )
    assert response.output_text == text
    message = anthropic_sdk(server).messages.create(
        model="",
        messages=question(file, messages_block),
        max_tokens=MAX_TOKENS,
        extra_body={"temperature": 0},
    )
    assert message.content[0].text == text


def test_a_photo_that_was_stored_sideways_reads_the_same(expected, server):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the orientation of a phone that is held upright
    file = saved(SIGNS["TIGER"].rotate(90, expand=True), exif=exif)
    assert chat(server, question(file)).choices[0].message.content == expected["TIGER"][1]


def test_a_follow_up_finds_the_image_in_the_prefix_cache(server):
    messages = question(saved(SIGNS["HELLO"]))
    first = chat(server, messages)
    second = chat(server, [*messages, first.choices[0].message, *from_user(text_part("Why?"))])
    # The cache holds whole pages, and vLLM's on a CPU have 128 tokens.
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 128
    assert server.metric("tokenline_prompt_images_total") >= 2
