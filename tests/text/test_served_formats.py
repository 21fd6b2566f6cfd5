"""A random model on each runner is held to the format of each adapter's real chat template."""

import json
import re

import jsonschema
import pytest

from tests.support.models import save_adapter, save_tiny_model
from tests.support.server import joined, serve
from tests.text.templates import TEMPLATES, tool

# A tag in each template's calls, and the one that ends its reasoning.
FAMILIES = {
    "qwen3_5_think": ("<parameter=city>", "</think>"),
    "gemma4_v5": ('<|"|>', "<channel|>"),
    "gptoss": ("to=functions.weather", "<|end|>"),
    "deepseekv4_1_flash": ("<｜DSML｜ invoke", "</think>"),
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "wet": {"type": "boolean"}},
    "required": ["city", "wet"],
}


@pytest.fixture(scope="module")
def served(backend, kits, tmp_path_factory):
    tokenizer, root = kits["added tags"].tokenizer, tmp_path_factory.mktemp("formats")
    model = save_tiny_model(root / "model", tokenizer=tokenizer, max_position_embeddings=2048)
    for name in FAMILIES:
        adapter = save_adapter(model, root / "adapters" / name)
        (adapter / "chat_template.jinja").write_text(TEMPLATES[name], "utf-8")
    with serve(
        model=model,
        adapters=",".join(f"{name}={root / 'adapters' / name}" for name in FAMILIES),
        backend=backend,
        dtype="float32",
        kv_cache_bytes="64MiB",
        max_lora_rank=8,
    ) as running:
        yield running


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_is_valid_and_in_the_models_own_format(served, kits, name):
    tokenizer, (tag, end_of_reasoning) = kits["added tags"].tokenizer, FAMILIES[name]
    events = served.stream(
        adapter=name,
        messages=[{"role": "user", "content": "Rain?"}],
        tools=[tool("weather", parameters=PARAMETERS, strict=True)],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        logit_bias={tokenizer.convert_tokens_to_ids(end_of_reasoning): 9},
        max_tokens=400,
        seed=0,
    )
    parts = [part for event in events for part in event.get("tool_calls", ())]
    jsonschema.validate(json.loads("".join(part["arguments"] for part in parts)), PARAMETERS)
    assert (joined(events), events[-2]["finish_reason"]) == ("", "tool_calls")
    written = tokenizer.decode(joined(events, "token_ids"))
    assert tag in written
    if end_of_reasoning == "</think>":  # these templates open the reasoning
        reasoning = "".join(event.get("reasoning", "") for event in events)
        assert reasoning == written.partition("</think>")[0].lstrip()


def test_a_budget_closes_the_reasoning_and_the_model_goes_on_from_there(served, kits):
    tokenizer, chat = kits["added tags"].tokenizer, [{"role": "user", "content": "Rain?"}]
    letters = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    body = {
        "adapter": "qwen3_5_think",
        "logit_bias": dict.fromkeys(letters, 50),
        "temperature": 0,
        "logprobs": 0,
    }
    events = served.stream(
        messages=chat, reasoning_budget=5, max_tokens=12, return_token_ids=True, **body
    )
    ids, closing = joined(events, "token_ids"), kits["added tags"].ids("\n</think>\n\n")
    assert ids[5:8] == closing
    assert (joined(events), len(ids)) == (tokenizer.decode(ids[8:]), 12)
    assert events[-1]["usage"]["reasoning_tokens"] == 5

    prompt = events[0]["prompt_token_ids"]
    assert (
        joined(served.stream(prompt=prompt + ids[:8], max_tokens=4, **body), "token_ids") == ids[8:]
    )
    scored = {"model": "qwen3_5_think", "prompt": prompt + ids, "echo": True, "logprobs": 0}
    [choice] = served.post("/v1/completions", scored | {"max_tokens": 0}).json()["choices"]
    logprobs = [entry["logprob"] for entry in joined(events, "logprobs")]
    assert logprobs == pytest.approx(choice["logprobs"]["token_logprobs"][-12:], abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_grammar_still_holds_after_the_budget(served, kits, name):
    tokenizer = kits["added tags"].tokenizer
    bias = dict.fromkeys(
        kits["added tags"].ids("<|channel|>analysis"), 30
    )  # so gpt-oss does reason
    bias[tokenizer.convert_tokens_to_ids(FAMILIES[name][1])] = -100  # and neither model ends it
    body = {
        "model": name,
        "messages": [{"role": "user", "content": "Rain?"}],
        "logit_bias": bias,
        "thinking_token_budget": 6,
        "max_tokens": 200,
        "seed": 0,
        "n": 2,
    }

    def messages(**fields):
        reply = served.post("/v1/chat/completions", body | fields).json()
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2 * 6
        return [choice["message"] for choice in reply["choices"]]

    answers = messages(guided_regex=r"\d{3}-(yes|no)")
    assert all(re.fullmatch("[0-9]{3}-(yes|no)", message["content"]) for message in answers)
    assert all(message["reasoning"] for message in answers)
    hidden = messages(guided_regex=r"\d{3}-(yes|no)", reasoning={"exclude": True})
    assert hidden == [{k: v for k, v in m.items() if "reasoning" not in k} for m in answers]
    tools = [tool("weather", parameters=PARAMETERS, strict=True)]
    for message in messages(tools=tools, tool_choice="required", parallel_tool_calls=False):
        [call] = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)


@pytest.mark.parametrize(
    ("constraint", "regex"),
    [
        ({"choice": ["yes", "yes, 東京", "<b>"]}, "yes|yes, 東京|<b>"),
        ({"regex": r" [a-f]{3}\n\d"}, r" [a-f]{3}\n\d"),
        ({"grammar": 'start: "(" D ")" | D "+" D\nD: /[0-9]/'}, r"\(\d\)|\d\+\d"),
    ],
)
def test_a_random_model_keeps_to_a_pattern(served, constraint, regex):
    body = {"structured_outputs": constraint, "n": 4, "seed": 0, "max_tokens": 40}
    chat = {"model": "qwen3_5_think", "messages": [{"role": "user", "content": "Rain?"}]}
    choices = served.post("/v1/completions", body | {"prompt": "Rain?"}).json()["choices"]
    choices += served.post("/v1/chat/completions", body | chat).json()["choices"]
    for choice in choices:
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        assert re.fullmatch(regex, text)
        assert choice["finish_reason"] == "stop"


def test_a_gap_is_filled_until_one_of_its_own_end_tokens(served, kits):
    tokenizer, gap = kits["added tags"].tokenizer, {"prompt": "a = ", "suffix": "\nb", "seed": 0}
    laid_out = tokenizer.encode("[SUFFIX]\nb[PREFIX]a = ")
    [choice] = served.post("/v1/completions", gap | {"return_token_ids": True}).json()["choices"]
    assert choice["prompt_token_ids"] == laid_out
    assert choice["text"] == joined(served.stream(prompt=laid_out, seed=0, max_tokens=16))
    end = tokenizer.convert_tokens_to_ids("[MIDDLE]")
    assert joined(served.stream(**gap, logit_bias={end: 100}), "token_ids") == [end]


@pytest.mark.parametrize("name", FAMILIES)
def test_with_tools_a_reply_is_a_call_or_keeps_to_the_pattern(served, name):
    body = {
        "model": name,
        "messages": [{"role": "user", "content": "Rain?"}],
        "tools": [tool("weather", parameters=PARAMETERS)],
        "parallel_tool_calls": False,
        "guided_regex": r"[a-z]-(yes|no)",
        "reasoning_budget": 2,
        "max_tokens": 200,
        "seed": 0,
        "n": 3,
    }
    for choice in served.post("/v1/chat/completions", body).json()["choices"]:
        message = choice["message"]
        if choice["finish_reason"] == "tool_calls":
            [call] = message["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)
        else:
            assert re.fullmatch(body["guided_regex"], message["content"])
