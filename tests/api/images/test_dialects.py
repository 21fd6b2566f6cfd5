"""Image parts in each dialect, sent by its real client."""

import anthropic
import httpx
import openai
import pytest

from tests.api.images.conftest import IMAGE_TOKEN_ID, LIMITS
from tests.support.pictures import (
    chat_part,
    data_url,
    from_user,
    messages_block,
    plain,
    responses_part,
    text_part,
)
from tests.support.sdk import anthropic_sdk, sdk
from tokenline.callers import ANYONE

RED, BLUE = (255, 0, 0), (0, 0, 255)
FILES = [plain(RED, (2, 8)), plain(BLUE, (3, 8))]
QUESTION = "Which is warmer?"
CUT_SHORT = plain(RED, (300, 300))[:200]  # its header is whole


def prompt(server):
    return server.engine.codec.decode(server.runner.jobs[-1].prompt_ids, keep_special=True)


def ask_native(server, files):
    server.stream(messages=from_user(*map(chat_part, files), text_part(QUESTION)))


def ask_chat(server, files):
    messages = from_user(*map(chat_part, files), text_part(QUESTION))
    return sdk(server).chat.completions.create(model="", messages=messages).usage.prompt_tokens


def ask_responses(server, files):
    items = from_user(*map(responses_part, files), {"type": "input_text", "text": QUESTION})
    return sdk(server).responses.create(input=items).usage.input_tokens


def ask_messages(server, files):
    turns = from_user(*map(messages_block, files), text_part(QUESTION))
    reply = anthropic_sdk(server).messages.create(model="", max_tokens=5, messages=turns)
    return reply.usage.input_tokens


def return_to_chat(server, files):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = [text_part("Shot:"), *map(chat_part, files)]
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": result},
    ]
    return sdk(server).chat.completions.with_raw_response.create(model="", messages=messages)


def return_to_responses(server, files):
    result = [{"type": "input_text", "text": "Shot:"}, *map(responses_part, files)]
    items = [
        {"role": "user", "content": QUESTION},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": result},
    ]
    return sdk(server).responses.with_raw_response.create(input=items)


def return_to_messages(server, files):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = [text_part("Shot:"), *map(messages_block, files)]
    turns = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [call]},
        *from_user({"type": "tool_result", "tool_use_id": "a", "content": result}),
    ]
    create = anthropic_sdk(server).messages.with_raw_response.create
    return create(model="", max_tokens=5, messages=turns)


# With the field of the first image in the result.
RETURNS = {
    return_to_chat: "messages[2].content[1].image_url",
    return_to_responses: "input[2].output[1].image_url",
    return_to_messages: "messages[2].content[0].content[1].source",
}
REFUSALS = (openai.BadRequestError, anthropic.BadRequestError)


@pytest.mark.parametrize("ask", [ask_native, ask_chat, ask_responses, ask_messages])
def test_each_dialect_gives_the_runner_the_same_prompt_and_images(seer, ask):
    total = seer.engine.metrics.num_images + 2
    num_tokens = ask(seer, FILES)
    expected = f"<|im_start|>User:{'<image>' * 5}{QUESTION}<end_of_utterance>\nAssistant:"
    assert (prompt(seer), seer.runner.colours) == (expected, [RED, BLUE])
    assert num_tokens in (None, len(seer.runner.jobs[-1].prompt_ids))
    assert f"tokenline_prompt_images_total {total}.0" in seer.engine.render_metrics(ANYONE)


def test_token_counts_include_the_images_and_run_no_job(seer):
    turns = from_user(*map(messages_block, FILES), text_part(QUESTION))
    items = from_user(*map(responses_part, FILES), {"type": "input_text", "text": QUESTION})
    chat = from_user(*map(chat_part, FILES), text_part(QUESTION))
    counts = {
        anthropic_sdk(seer).messages.count_tokens(model="", messages=turns).input_tokens,
        sdk(seer).responses.input_tokens.count(input=items).input_tokens,
        seer.post("/tokenize", {"messages": chat}).json()["count"],
    }
    assert not seer.runner.jobs
    assert counts == {ask_chat(seer, FILES)}


def test_a_stored_response_keeps_its_images_for_the_next_turn(seer):
    responses = sdk(seer).responses
    first = responses.create(input=from_user(responses_part(FILES[0])))
    responses.create(input=from_user(responses_part(FILES[1])), previous_response_id=first.id)
    assert seer.runner.colours == [RED, BLUE]
    count = responses.input_tokens.count(input="And?", previous_response_id=first.id)
    second = responses.create(input="And?", previous_response_id=first.id)
    assert count.input_tokens == second.usage.input_tokens
    (item,) = responses.input_items.list(first.id).data
    assert item.content[0].image_url == data_url(FILES[0])
    responses.create(input=[{"type": "item_reference", "id": item.id}])
    assert seer.runner.colours == [RED]


@pytest.mark.parametrize("send", RETURNS)
def test_the_model_sees_the_images_that_a_tool_returned(seer, send):
    reply = send(seer, FILES)
    assert seer.runner.colours == [RED, BLUE]
    assert "Shot:" in prompt(seer)
    assert "X-Tokenline-Ignored" not in reply.headers


@pytest.mark.parametrize("send", RETURNS)
@pytest.mark.parametrize("bad", [b"no image", CUT_SHORT, "file:a.png"], ids=["text", "cut", "url"])
def test_a_bad_image_from_a_tool_becomes_a_note(seer, send, bad):
    reply = send(seer, [bad, FILES[1]])
    assert reply.headers["X-Tokenline-Ignored"] == RETURNS[send]
    assert seer.runner.colours == [BLUE]
    assert "Shot:\n[An image" in prompt(seer)


def test_an_agent_past_the_count_loses_its_oldest_screenshots(seer):
    reply = return_to_messages(seer, [FILES[0], *[FILES[1]] * LIMITS["max_images"]])
    assert reply.headers["X-Tokenline-Ignored"] == RETURNS[return_to_messages]
    assert seer.runner.colours == [BLUE] * LIMITS["max_images"]


@pytest.mark.parametrize("send", RETURNS)
def test_a_text_model_gets_a_note_for_an_image_from_a_tool(fake, send):
    assert send(fake, FILES[:1]).headers["X-Tokenline-Ignored"] == RETURNS[send]
    assert "Shot:\n[An image" in prompt(fake)


@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_messages])
def test_a_text_model_refuses_the_image_of_a_user(fake, ask):
    with pytest.raises(REFUSALS, match=r"\[0\]: images are not supported, as this model reads"):
        ask(fake, FILES)


@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_messages])
@pytest.mark.parametrize("bad", [b"no image", CUT_SHORT], ids=["text", "cut"])
def test_a_bad_image_from_a_user_is_refused_by_its_field(seer, ask, bad):
    with pytest.raises(REFUSALS, match=r"\[0\].content\[1\].(image_url|source): the"):
        ask(seer, [FILES[0], bad])
    assert not seer.runner.jobs


def test_a_file_id_is_refused(seer):
    with pytest.raises(openai.BadRequestError, match="file ids are not supported"):
        sdk(seer).responses.create(input=from_user({"type": "input_image", "file_id": "file-1"}))


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_only_users_and_tools_send_images(seer, role):
    reply = seer.post("/v1/stream", {"messages": [{"role": role, "content": [chat_part("a")]}]})
    assert f"a message from the {role} cannot hold an image" in reply.text


def test_text_that_spells_the_image_token_stays_text(seer):
    seer.stream(messages=from_user(text_part("<image>"), chat_part(FILES[0]), text_part("<image>")))
    assert seer.runner.jobs[-1].prompt_ids.count(IMAGE_TOKEN_ID) == 2  # the image's width
    assert prompt(seer).count("<image>") == 4


def test_the_list_of_models_states_the_limits(seer, fake):
    assert httpx.get(f"{fake.url}/v1/models").json()["data"][0]["images"] is None
    assert httpx.get(f"{seer.url}/v1/models").json()["data"][0]["images"] == {
        "max_count": 4,
        "max_bytes": 300_000,
        "max_pixels": 1_000_000,
        "max_body_bytes": 450_000,
        "media_types": ["image/jpeg", "image/png", "image/webp", "image/gif"],
    }
