"""`/v1/chat/completions` over a scripted runner, read by the OpenAI SDK in its strict mode."""

import json

import httpx
import openai
import pytest

from tests.support.fake import serve_fake
from tests.support.models import SMOL, load_tokenizer
from tests.support.sdk import sdk
from tokenline.api import streaming

HELLO = {"model": SMOL, "messages": [{"role": "user", "content": "Hello"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
TWO_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "台北"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock"}\n</tool_call>'
)


@pytest.fixture
def chat(fake):
    with sdk(fake) as client:
        yield client.chat.completions


def whole(chat, **fields):
    return chat.create(**HELLO | fields)


def streamed(chat, **fields):
    with chat.stream(**HELLO | fields, stream_options={"include_usage": True}) as stream:
        return stream.until_done().current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_each_choice_is_an_assistants_message(fake, chat, ask):
    fake.says("Hi 뷁🦩\u2028!")
    reply = ask(chat, n=3)

    assert [
        (c.index, c.message.role, c.message.content, c.finish_reason) for c in reply.choices
    ] == [(index, "assistant", "Hi 뷁🦩\u2028!", "stop") for index in range(3)]
    prompt = load_tokenizer().apply_chat_template(HELLO["messages"], add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])
    assert reply.usage.completion_tokens == 3 * (len(fake.runner.script) + 1)


@both_ways
def test_logprobs_of_half_a_character_hold_the_tokens_own_bytes(fake, chat, ask):
    fake.says("뷁🦩")
    *entries, end = ask(chat, logprobs=True, top_logprobs=2).choices[0].logprobs.content

    assert len(entries) > 2
    assert b"".join(bytes(entry.bytes) for entry in entries) == "뷁🦩".encode()
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -1.5]
    assert end.token == "<|im_end|>"


@both_ways
def test_two_calls_have_distinct_ids_and_no_arguments_is_an_empty_object(fake, chat, ask):
    fake.says(TWO_CALLS)
    for choice in ask(chat, tools=TOOLS, n=2).choices:
        first, second = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert not choice.message.content
        assert (first.function.name, second.function.name) == ("weather", "clock")
        assert json.loads(first.function.arguments) == {"city": "台北"}
        assert second.function.arguments == "{}"
        assert first.id != second.id


def test_a_streamed_call_is_named_once_under_its_index(fake, chat):
    fake.says(TWO_CALLS)
    chunks = whole(chat, tools=TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert [(part.index, part.function.name) for part in parts if part.id] == [
        (0, "weather"),
        (1, "clock"),
    ]


def test_any_max_tokens_with_tools_on_offer_gives_one_finish_reason(fake, chat):
    fake.says(TWO_CALLS)
    length = len(fake.runner.script)
    for max_tokens in range(length + 2):
        chunks = whole(chat, tools=TOOLS, max_completion_tokens=max_tokens, stream=True)
        *earlier, last = [chunk.choices[0].finish_reason for chunk in chunks]
        assert not any(earlier)
        assert last == ("length" if max_tokens <= length else "tool_calls")


@both_ways
def test_a_replys_message_can_be_sent_back_with_the_results(fake, chat, ask):
    fake.says(TWO_CALLS)
    message = ask(chat, tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result of {call.function.name}"}
        for call in message.tool_calls
    ]
    ask(chat, tools=TOOLS, messages=[*HELLO["messages"], message, *results])

    prompt = load_tokenizer().decode(fake.runner.jobs[-1].prompt_ids)
    assert all(part in prompt for part in ["台北", "result of weather", "result of clock"])


def test_reasoning_has_a_field_of_its_own(tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}<think>")
    with serve_fake(chat_template=template) as thinker:
        thinker.says("Let me see.</think>Four.")
        for ask in (whole, streamed):
            message = ask(sdk(thinker).chat.completions).choices[0].message
            assert message.content == "Four."
            assert message.reasoning == message.reasoning_content == "Let me see."


def test_nulls_text_parts_and_spare_fields_change_nothing(fake, chat):
    parts = [{"type": "text", "text": "Hello"}]
    nulls = dict.fromkeys(["stop", "n", "seed", "tools", "logprobs", "audio", "stream_options"])
    whole(chat)
    whole(chat, messages=[{"role": "user", "content": parts, "name": None}], **nulls)
    whole(
        chat, user="me", metadata={"a": "b"}, store=True, modalities=["text"], service_tier="auto"
    )
    routed = {"no_stop_trim": False, "separate_reasoning": True, "continue_final_message": False}
    whole(chat, extra_body=routed)

    plain, *others = fake.runner.jobs
    assert others == [plain] * 3


def test_developer_is_the_system_role(fake, chat):
    for role in ["system", "developer"]:
        whole(chat, messages=[{"role": role, "content": "Be brief."}, *HELLO["messages"]])
    assert fake.runner.jobs[0] == fake.runner.jobs[1]


def test_sampling_fields_reach_the_runner(fake, chat):
    extras = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2}
    own = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "presence_penalty": 1}
    whole(chat, **own, max_tokens=9, max_completion_tokens=3, extra_body=extras)

    (job,) = fake.runner.jobs
    assert {name: getattr(job.sampling, name) for name in own | extras} == own | extras
    assert job.max_tokens == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"modalities": ["text", "audio"]},
        {"reasoning_effort": "plenty"},
        {"web_search_options": {}},
        {"functions": [{"name": "old"}]},
        {"top_logprobs": 2},
        {"prompt_logprobs": 2},
        {"tool_choice": "required"},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
)
def test_what_cannot_be_honoured_gets_400_by_name(chat, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        whole(chat, stream=True, extra_body=fields)


def test_an_unknown_model_gets_404(chat):
    with pytest.raises(openai.NotFoundError, match="gpt-4") as refusal:
        whole(chat, model="gpt-4", stream=True)
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_a_cancelled_reply_reads_as_cut_short(fake, chat):
    fake.runner.paused = True
    chunks = whole(chat, stream=True)
    httpx.delete(f"{fake.url}/v1/stream/{next(chunks).id}").raise_for_status()
    assert [chunk.choices[0].finish_reason for chunk in chunks] == ["length"]


def test_a_stream_read_byte_by_byte_gives_the_same_chunks_as_all_at_once(fake, chat):
    def deltas(cut):
        stream = whole(chat, stream=True)
        body = stream.response.read()
        stream.response.iter_bytes = lambda: iter(cut(body))
        return [chunk.choices[0].delta.content or "" for chunk in stream]

    fake.says("東北\u2028🦩\r\n")
    at_once = deltas(lambda body: [body])
    assert deltas(lambda body: [bytes([byte]) for byte in body]) == at_once
    assert "".join(at_once) == "東北\u2028🦩\r\n"


def test_the_sdk_reads_through_the_heartbeats_of_a_long_wait(fake, chat, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    fake.says("Hi")
    fake.runner.paused = True
    stream = whole(chat, stream=True)
    network_reads = stream.response.iter_bytes

    def resume_after_a_heartbeat():
        for data in network_reads():
            fake.runner.paused &= b": ping" not in data
            yield data

    stream.response.iter_bytes = resume_after_a_heartbeat
    assert stream.response.headers["X-Accel-Buffering"] == "no"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hi"


def test_a_last_message_can_be_continued(fake, chat):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "Well,"}]
    whole(chat, messages=messages, extra_body={"continue_final_message": True})
    assert load_tokenizer().decode(fake.runner.jobs[0].prompt_ids).endswith("assistant\nWell,")
