"""`/v1/completions` over a scripted runner, read by the OpenAI SDK."""

import httpx
import openai
import pytest
from transformers import AutoTokenizer, LlamaConfig

from tests.support.fake import eventually, serve_fake
from tests.support.models import SMOL, load_tokenizer
from tests.support.sdk import sdk
from tests.text.conftest import save_sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of this route


@pytest.fixture
def complete(fake):
    with sdk(fake, strict=False) as client:
        yield lambda prompt="Hi", **fields: client.completions.create(
            **{"model": SMOL, "prompt": prompt} | fields
        )


def ids_of(text):
    return load_tokenizer().encode(text)


def test_a_whole_reply_has_the_published_shape(fake):
    fake.says(" there!")
    reply = sdk(fake).completions.create(model=SMOL, prompt="Hi you", n=2, logprobs=2)

    assert (reply.model, reply.object) == (SMOL, "text_completion")
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (0, " there!", "stop"),
        (1, " there!", "stop"),
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 6, 8)
    assert usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("given", [{}, {"max_tokens": None}])
def test_max_tokens_is_16_by_default(complete, given):
    reply = complete(extra_body={"ignore_eos": True}, **given)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_usage_comes_in_a_last_chunk_only_when_asked_for(fake, complete):
    fake.says(" a b")
    *chunks, last = complete(stream=True, stream_options={"include_usage": True})

    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, "stop"]
    assert [chunk.usage for chunk in chunks] == [None] * 3
    assert (last.choices, last.usage.completion_tokens) == ([], 3)
    assert all(chunk.choices and not chunk.usage for chunk in complete(stream=True))


def test_continuous_usage_counts_up(fake, complete):
    fake.says(" a b")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("encode", [str, ids_of])
def test_choices_of_a_list_of_prompts_are_numbered_by_prompt(fake, complete, stream, encode):
    fake.says("!")
    prompts = ["One", "Two words", "東北"]
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = complete([*map(encode, prompts)], n=2, echo=True, stream=stream, **options)

    chunks = list(reply) if stream else [reply]
    texts = [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == [f"{prompt}!" for prompt in prompts for _ in range(2)]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].usage.prompt_tokens == sum(len(ids_of(prompt)) for prompt in prompts)
    assert chunks[-1].usage.completion_tokens == 12


def test_the_id_of_a_list_of_prompts_cancels_them_all(fake, complete):
    fake.runner.delay = 0.05
    stream = complete(["a", "b", "c"], stream=True, max_tokens=100, extra_body={"ignore_eos": True})
    assert httpx.delete(f"{fake.url}/v1/stream/{next(stream).id}").status_code == 204
    choices = [chunk.choices[0] for chunk in stream]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2]
    assert len(choices) < 50


def test_one_bad_prompt_of_a_list_refuses_the_request_and_stops_the_others(fake, complete):
    fake.runner.paused = True
    with pytest.raises(openai.BadRequestError, match=r"prompt\[2\].*999999"):
        complete([[5], [6], [999_999]], stream=True)
    eventually(lambda: fake.runner.running == 0)


def test_hanging_up_stops_every_prompt_of_a_list(fake, complete):
    fake.runner.paused = True
    with complete(["a", "b", "c"], stream=True):
        eventually(lambda: fake.runner.running == 3)
    eventually(lambda: fake.runner.running == 0)


def test_prompts_times_n_is_bounded(fake, complete):
    with pytest.raises(openai.BadRequestError, match=r"130, over the limit of 128"):
        complete(["a"] * 65, n=2)
    assert not fake.runner.jobs


def test_echo_with_no_new_tokens_scores_the_prompt(complete):
    prompt = "<|im_start|>Hello there, world"
    (choice,) = complete(prompt, echo=True, logprobs=2, max_tokens=0).choices

    spans = load_tokenizer()(prompt, return_offsets_mapping=True)["offset_mapping"]
    assert (choice.text, choice.finish_reason) == (prompt, "length")
    assert choice.logprobs.tokens == [prompt[begin:end] for begin, end in spans]
    assert choice.logprobs.text_offset == [begin for begin, _ in spans]
    assert choice.logprobs.token_logprobs == [None, *[-0.5] * (len(spans) - 1)]
    assert [top and len(top) for top in choice.logprobs.top_logprobs] == [None, 2, 2, 2, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("echo", [False, True])
def test_offsets_count_code_points_from_the_start_of_the_prompt(fake, complete, stream, echo):
    prompt, output = "뷁 is", " a 🦩 or not"
    fake.says(output)
    # The stop string never completes, but holds text back on the way.
    reply = complete(prompt, echo=echo, logprobs=0, stop=[" or else"], stream=stream)

    parts = [chunk.choices[0].logprobs for chunk in (reply if stream else [reply])]
    spans = load_tokenizer()(prompt + output, return_offsets_mapping=True)["offset_mapping"]
    expected = [begin for begin, _ in spans if echo or begin >= len(prompt)]
    end_token = len(prompt + output)
    assert [offset for part in parts for offset in part.text_offset] == [*expected, end_token]


def test_offsets_skip_the_begin_token_and_the_space_that_sentencepiece_adds(tmp_path):
    save_sentencepiece(tmp_path)
    LlamaConfig().save_pretrained(tmp_path)
    text = "She opened the 뷁 door"
    encoding = AutoTokenizer.from_pretrained(tmp_path)(text, return_offsets_mapping=True)
    with serve_fake(model=str(tmp_path)) as served:
        reply = sdk(served, strict=False).completions.create(
            model=SMOL, prompt=text, echo=True, logprobs=0, max_tokens=0
        )

    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens[:2] == ["<s>", " She"]
    assert logprobs.text_offset == [begin for begin, _ in encoding["offset_mapping"]]


def test_half_characters_stay_distinct_among_the_alternatives(fake, complete):
    fake.says("뷁")
    logprobs = complete(logprobs=3, max_tokens=1).choices[0].logprobs
    assert logprobs.tokens == [r"bytes:\xeb"]
    assert len(logprobs.top_logprobs[0]) == 3


def test_echo_of_ids_that_end_inside_a_character_repeats_nothing(fake, complete):
    *begun, last = ids_of("A 뷁")
    fake.runner.script = [last]
    assert complete(begun, echo=True).choices[0].text == "A 뷁"


def test_prompt_logprobs_have_vllms_shape(complete):
    first, second = (
        complete("Hi there", extra_body={"prompt_logprobs": 1}).choices[0].prompt_logprobs
    )
    entry = {"logprob": -0.5, "rank": 1, "decoded_token": " there"}
    assert (first, second) == (None, {str(ids_of(" there")[0]): entry})


def test_fields_that_change_nothing_are_accepted(fake, complete):
    fake.says("ok")
    spare = {"use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True}
    reply = complete(user="me", suffix="", n=2, best_of=2, extra_body=spare)
    assert reply.choices[1].text == "ok"


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"suffix": "end"}, "unsupported_value"),
        ({"best_of": 3}, "unsupported_value"),
        ({"use_beam_search": True}, "unsupported_value"),
        ({"temprature": 0}, "unknown_field"),
        ({"prompt": ["a", 1]}, "invalid_value"),
        ({"prompt": []}, "invalid_value"),
        ({"prompt": None}, "missing_field"),
        ({"logprobs": 21}, "limit_exceeded"),
        ({"max_tokens": 5000}, "context_length_exceeded"),
        ({"prompt": "word " * 3000}, "context_length_exceeded"),
    ],
)
def test_a_bad_streamed_request_gets_400_naming_the_field(complete, fields, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(stream=True, extra_body=fields)
    assert ([refusal.value.param], refusal.value.code) == (list(fields), code)


@pytest.mark.parametrize("prompt", ["Hi", ["Hi", "Ho"]])
def test_a_runner_that_fails_on_the_third_token_makes_the_sdk_raise(fake, complete, prompt):
    fake.runner.script = [*ids_of(" a b"), RuntimeError("/secret/path")]
    texts = []
    with pytest.raises(openai.APIError, match="the server failed") as failure:
        for chunk in complete(prompt, stream=True):
            texts.append(chunk.choices[0].text)
    assert set(texts) == {" a", " b"}
    assert "secret" not in str(failure.value.body)
    with pytest.raises(openai.InternalServerError):
        complete(prompt)
