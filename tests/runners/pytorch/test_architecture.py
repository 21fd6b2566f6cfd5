import pytest
from transformers import AutoConfig

from runners.pytorch.architecture import context_length
from tokenline.errors import StartupError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}


@pytest.mark.parametrize(
    ("family", "fields", "limit"),
    [
        ("llama", {"max_position_embeddings": 777}, 777),
        ("gpt2", {"n_positions": 777}, 777),
        ("mpt", {"max_seq_len": 777}, 777),
        ("bart", {"max_position_embeddings": 777}, 777),
        ("gemma3", {"text_config": {"max_position_embeddings": 777}}, 777),
        ("qwen2", {"max_position_embeddings": 1000, "rope_parameters": YARN}, 4000),
    ],
)
def test_the_context_is_the_models_own_or_less(family, fields, limit):
    config = AutoConfig.for_model(family, **fields)
    assert context_length(config, None) == context_length(config, limit) == limit
    assert context_length(config, 100) == 100
    with pytest.raises(StartupError, match=f"MAX_MODEL_LEN={limit + 1} .* {limit} tokens"):
        context_length(config, limit + 1)


@pytest.mark.parametrize(
    ("family", "fields", "default"),
    [("bloom", {}, 2048), ("mamba", {}, 2048), ("t5", {"n_positions": 512}, 512)],
)
def test_a_model_with_no_limit_takes_any_context(family, fields, default):
    config = AutoConfig.for_model(family, **fields)
    assert context_length(config, None) == default
    assert context_length(config, 50_000) == 50_000
