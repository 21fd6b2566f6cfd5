"""What a family does not implement is refused with its reason, and so goes to the fallback."""

import pytest
import transformers

from runners.pytorch.load import load_model
from runners.pytorch.models import build_graph
from runners.pytorch.ops import KeyValues, NotCoveredError
from tests.support.families import family_config, save_family
from tests.support.models import load_reference
from tokenline.contract import RunnerConfig

from .kit import assert_matches

HALF_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantized in a form"),
        ("gpt_oss", {"quantization_config": {"quant_method": "hqq"}}, "quantized in a form"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "caps its attention"),
        ("llama", {"hidden_act": "relu"}, "activation is relu"),
        ("llama", {"rope_parameters": {"rope_type": "other"}}, "rope type is other"),
        ("llama", {"rope_parameters": HALF_ROPE}, "part of a head"),
        ("llama", {"num_hidden_layers": 0}, "no layers"),
        ("llama", {"num_key_value_heads": 4}, "sizes of its Attention"),
        ("mistral", {"sliding_window": -1}, "sizes of its KeyValues"),
        ("mixtral", {"num_experts_per_tok": 6}, "sizes of its Experts"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "type chunked_attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "type sliding_attention"),
        ("lfm2", {"layer_types": ["sliding_attention"] * 3}, "type sliding_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 500}, "no per-layer embedding"),
        ("smollm3", {"no_rope_layers": [1]}, "config cannot be read"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, changes, reason):
    config = family_config(name)
    config.update(changes)
    with pytest.raises(NotCoveredError, match=reason):
        build_graph(config)


@pytest.mark.parametrize("model_type", ["gpt2", "paligemma"])
def test_other_model_types_are_refused(model_type):
    with pytest.raises(NotCoveredError, match=f"{model_type}, has no family"):
        build_graph(transformers.AutoConfig.for_model(model_type))


def test_a_refused_model_runs_on_the_fallback(tmp_path):
    folder = save_family(tmp_path, "llama", hidden_act="relu")
    model = load_model(RunnerConfig(model=str(folder), device="cpu"))
    assert model.description.startswith("packed model")
    assert_matches(model, load_reference(folder))


@pytest.mark.parametrize(("stated", "used"), [(511, 511), (512, None)])
def test_a_window_that_holds_the_whole_context_is_none(stated, used):
    graph = build_graph(family_config("phi3", sliding_window=stated))
    assert {op.window for op in graph.all(KeyValues)} == {used}
