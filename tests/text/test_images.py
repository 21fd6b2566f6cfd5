"""Chats with images get the ids that transformers' processor gives them."""

import functools
from dataclasses import replace

import PIL.Image
import pytest
import transformers

from tests.support.models import hub_folder
from tests.support.pictures import from_user, smol_vlm_without_weights, text_part
from tests.text.templates import TEMPLATES, past_call, tool
from tokenline.contract import Image, PreparedImage
from tokenline.errors import BadRequestError
from tokenline.request import Request
from tokenline.text.codec import Codec

WIDE, TALL = PIL.Image.new("RGB", (90, 30)), PIL.Image.new("RGB", (30, 90))
TILES = {"size": {"longest_edge": 1024}}  # two tiles and an overview, in place of the usual many
# By template: what it writes for an image.
PLACEHOLDERS = {
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "idefics3": "<image>",
    "llava_next": "<image>",
    "qwen2_5_vl": "<|image_pad|>",
    "qwen3_vl": "<|image_pad|>",
    "qwen3_5_think": "<|image_pad|>",
    "smolvlm": "<image>",
}


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(smol_vlm_without_weights())


@pytest.fixture(scope="module")
def codec():
    return Codec.load(smol_vlm_without_weights())


@pytest.fixture(scope="module")
def images(processor):
    def prepared(picture):
        (ids,) = processor(text="<image>", images=[picture], **TILES)["input_ids"]
        return PreparedImage(
            image=Image(str(picture.size), picture.copy),
            placeholder="<image>",
            markup=processor.decode(ids),
            token_id=processor.image_token_id,
            num_tokens=ids.count(processor.image_token_id),
        )

    return [prepared(WIDE), prepared(TALL)]


def two_turns(first, second, text=str):
    return [
        *from_user(text("Look:\n"), first, text("\nWhat is it?")),
        {"role": "assistant", "content": [text("A bar.")]},
        *from_user(second, text("And this?")),
    ]


def for_transformers():
    return two_turns({"type": "image"}, {"type": "image"}, text_part)


def test_the_ids_are_those_of_the_processor(processor, codec, images):
    text = processor.apply_chat_template(for_transformers(), add_generation_prompt=True)
    (expected,) = processor(text=text, images=[[WIDE, TALL]], **TILES)["input_ids"]
    prompt = codec.encode(Request(messages=two_turns(*images)), 8192)
    assert (prompt.ids, prompt.images) == (expected, images)


def test_no_token_of_the_markup_can_be_spelled_by_a_user(codec, images):
    def control_ids(text):
        ids = codec.encode(Request(messages=from_user(text, images[0], text)), 8192).ids
        return [token for token in ids if token in codec.vocabulary.added_ids.values()]

    assert control_ids(images[0].markup) == control_ids("Hello")


def test_an_image_token_that_is_not_special_is_refused_in_text(codec, images):
    (word_id,) = codec.encode(Request(prompt="cat"), 9).ids
    image = replace(images[0], markup="cat", token_id=word_id, num_tokens=1)
    assert codec.encode(Request(messages=from_user(image, "\ndog")), 99).images == [image]
    with pytest.raises(BadRequestError, match="image token"):
        codec.encode(Request(messages=from_user(image, "\ncat")), 99)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_leaves_it_out(codec, images, side):
    request = Request(messages=two_turns(*images), truncation_side=side)
    whole, counts = codec.encode(request, 8192).ids, set()
    for limit in [*range(1, len(whole), 7), len(whole)]:
        prompt = codec.encode(replace(request, truncate_prompt_tokens=limit), 8192)
        ids, count = prompt.ids, len(prompt.images)
        assert len(ids) <= limit
        assert ids == (whole[-len(ids) :] if side == "left" else whole[: len(ids)])
        assert prompt.images == (images[2 - count :] if side == "left" else images[:count])
        text = codec.decode(ids, keep_special=True)
        for image in prompt.images:
            text = text.replace(image.markup.strip(), "", 1)
        assert "image>" not in text
        counts.add(count)
    assert counts == {0, 1, 2}


@functools.cache
def _text_codec():
    return Codec.load(hub_folder())


def rendered(name, images, make_request):
    images = [replace(image, placeholder=PLACEHOLDERS[name]) for image in images]
    codec = _text_codec().for_adapter({"chat_template.jinja": TEMPLATES[name].encode()})
    chat = codec.render(make_request(*images))
    assert chat.images == images
    return chat.text


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_template_gets_the_parts_that_transformers_gives_it(name, images):
    expected = _text_codec()._tokenizer.apply_chat_template(
        for_transformers(),
        chat_template=TEMPLATES[name],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert rendered(name, images, lambda *both: Request(messages=two_turns(*both))) == expected


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_every_template_shows_the_image_in_a_result(name, images):
    def make_request(first, second):
        messages = [
            *from_user(first, "Take another."),
            {"role": "assistant", "tool_calls": [past_call("a", "shoot", {})]},
            {"role": "tool", "tool_call_id": "a", "content": ["Taken.", second]},
        ]
        return Request(messages=messages, tools=[tool("shoot")])

    text = rendered(name, images, make_request)
    assert text.count(PLACEHOLDERS[name]) == 2
    assert text.index("Take another.") < min(text.index("Taken."), text.rindex(PLACEHOLDERS[name]))
    assert "'type'" not in text  # as where a template prints the list of parts


def test_a_template_with_no_place_for_an_image_refuses_it(images):
    with pytest.raises(BadRequestError, match="chat template refused"):
        _text_codec().render(Request(messages=from_user(images[0])))
