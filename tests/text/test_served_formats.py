"""A random model on each runner is held to the format of each adapter's real chat template."""

import json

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
