"""Models of real sizes with random weights. Speed depends on the shapes, not on the values."""

import itertools
import string
from pathlib import Path
from typing import Any

from tokenline.loadgen import WORDS

QWEN3_5 = "random/Qwen3.5-0.8B"
GEMMA3 = "random/Gemma-3-1B"
QWEN3_MOE = "random/Qwen3-MoE-1B"

# Fields of transformers' configs. The first two are the text parts of the published models.
CONFIGS: dict[str, dict[str, Any]] = {
    QWEN3_5: {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    GEMMA3: {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # No published one is this small: Qwen3-30B-A3B at half the widths, heads and experts.
    QWEN3_MOE: {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "moe_intermediate_size": 384,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
_END = "<|end|>"


def write_model(fields: dict[str, Any], target: Path) -> None:
    """Save a model in bfloat16, with transformers' own initial weights, and its tokenizer."""
    import torch  # these take seconds
    import transformers

    ids: dict[str, Any] = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(**fields, **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    loader: Any = transformers.AutoModelForCausalLM
    loader.from_config(config, dtype=torch.bfloat16).save_pretrained(target)
    _write_tokenizer(config.vocab_size, target)


def _write_tokenizer(vocab_size: int, target: Path) -> None:
    """Nearly every id is a word after a space, so a random reply reads back as the same ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    words = (f"Ġ{word}" for word in itertools.chain(WORDS, made_up))
    pieces = dict.fromkeys([_END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    vocabulary = dict(zip(pieces, range(vocab_size), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrap: Any = PreTrainedTokenizerFast
    wrap(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(target)
