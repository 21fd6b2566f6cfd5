"""A config's regular expressions may come from an upload."""

import json

import pytest

from adapters import config
from tokenline.errors import AdapterError

MODULE = "model.layers.10.self_attn.q_proj"


def targets(pattern):
    fields = {"peft_type": "LORA", "target_modules": pattern}
    return config.parse_config(json.dumps(fields).encode()).targets(MODULE)


def test_lookaheads_and_counts_work_as_in_peft():
    assert targets(r"^(?!.*vision).*\.\d{1,2}\.(\w+\.)+[qv]_proj")
    assert not targets(r".*\.\d{3}\..*")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(.|..|.?)*\d{9}", "takes too long"),
        ("(?:.{999}){999}", "repeats too much"),
        ("(" * 30 + "." + ")+" * 30, "repeats too much"),
    ],
)
def test_a_pattern_that_would_take_too_much_time_or_memory_is_refused(pattern, cause, monkeypatch):
    monkeypatch.setattr(config, "PATTERN_SECONDS", 0.02)
    with pytest.raises(AdapterError, match=cause):
        targets(pattern)


def test_a_rank_for_each_module_of_a_large_model_is_compiled_once():
    ranks = {f"layers.{layer}.q_proj": layer + 1 for layer in range(560)}
    parsed = config.LoraConfig(peft_type="LORA", rank_pattern=ranks)
    assert parsed.rank("model.layers.559.q_proj") == 560
    num_compiled = config._compiled.cache_info().misses
    assert parsed.rank("model.layers.558.q_proj") == 559
    assert config._compiled.cache_info().misses == num_compiled
